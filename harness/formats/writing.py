"""Writing files whole or not at all."""

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO

from harness.formats.errors import InputError, refused_by_system

_INPUT_SUFFIXES = (".py", ".toml", ".json", ".jsonl", ".lock")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_report_target(path: Path) -> None:
    """Left without its value, an option that names a report's file takes the SOLUTION after it."""
    if os.path.isfile(path) and path.suffix.lower() in _INPUT_SUFFIXES:
        raise InputError("the report would overwrite this file", path=path, remedy="Name another file.")


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The old file stays whole until the new one is.

    The text waits in a file with no name, so a process that is killed inside the block leaves nothing.
    """
    if path.exists() and not path.is_file():  # a pipe or a terminal; for a folder, `open` says so
        with open(path, "w", encoding="utf-8", newline="\n") as stream:
            yield stream
        return
    target = path.resolve()
    with _naming(path):
        spool = tempfile.TemporaryFile(dir=next(filter(os.path.exists, target.parents)))  # noqa: SIM115
    try:
        with io.TextIOWrapper(spool, encoding="utf-8", newline="\n") as stream:
            yield stream
            stream.seek(0)
            with undone_on_failure() as undo, _naming(path):
                make_folder(target.parent, undo)
                _put(target, spool)
    except OSError as error:
        if error.errno in _NO_ROOM and not error.filename:
            raise refused_by_system(error, path) from None
        raise


def write_file(path: Path, content: bytes) -> None:
    """As `replacing`, for content that is at hand."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    with undone_on_failure() as undo:
        change_files({path.resolve(): content}, undo)


@contextmanager
def undone_on_failure() -> Iterator[ExitStack]:
    """Its callbacks run, the last first, only if the block fails or is interrupted."""
    with ExitStack() as undo:
        yield undo
        undo.pop_all()


def change_files(changes: Mapping[Path, bytes | None], undo: ExitStack) -> None:
    """Write each file in turn, or delete it for None, and tell `undo` how to put it back."""
    for path, content in changes.items():
        with _naming(path):
            if content is not None:
                make_folder(path.parent, undo)
            old = path.read_bytes() if path.exists() else None
            undo.callback(_restore, path, old, None if old is None else path.stat().st_mode)
            if content is None:
                path.unlink(missing_ok=True)
            else:
                _put(path, io.BytesIO(content))


def make_folder(folder: Path, undo: ExitStack) -> None:
    for missing in reversed([place for place in (folder, *folder.parents) if not place.is_dir()]):
        undo.callback(_remove_if_empty, missing)
        missing.mkdir(exist_ok=True)


def _put(path: Path, content: IO[bytes]) -> None:
    partial = path.with_name(f".harness-{os.urandom(8).hex()}")
    try:
        with open(partial, "xb") as file:
            shutil.copyfileobj(content, file)
        with suppress(OSError):  # there may be no old file, or no modes on this file system
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _restore(path: Path, content: bytes | None, mode: int | None) -> None:
    if content is None or mode is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != content:
        _put(path, io.BytesIO(content))
        path.chmod(mode)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The system names our temporary file, or none."""
    try:
        yield
    except OSError as error:
        raise refused_by_system(error, path) from None
