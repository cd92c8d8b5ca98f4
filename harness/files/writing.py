"""Writing files whole or not at all."""

import codecs
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO, cast

from harness.files.scratch import temporary_path
from harness.schema.errors import InputError, refused_by_system

_INPUT_SUFFIXES = (".py", ".toml", ".json", ".jsonl", ".lock")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_report_target(path: Path) -> None:
    """Left without its value, an option that names a report's file takes the SOLUTION after it."""
    if os.path.isfile(path) and path.suffix.lower() in _INPUT_SUFFIXES:
        raise InputError("the report would overwrite this file", path=path, remedy="Name another file.")


def require_free(files: Iterable[Path], remedy: str) -> None:
    """Raises if anything stands at one of these paths, or where one of their folders must be."""
    for file in files:
        obstacles = [file, *(parent for parent in file.parents if not parent.is_dir())]
        if taken := next(filter(os.path.lexists, obstacles), None):
            raise InputError("this exists already, so nothing was written", path=taken, remedy=remedy)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The old file stays whole until the new one is."""
    with replacing_bytes(path) as file:
        # Not TextIOWrapper, which would close the file when it is collected.
        yield cast(TextIO, codecs.getwriter("utf-8")(file))


@contextmanager
def replacing_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The content waits in a file with no name, so a process that is killed in the block leaves nothing."""
    if path.exists() and not path.is_file():  # a pipe or a terminal; for a folder, `open` says so
        with open(path, "wb") as stream:
            yield stream
        return
    target = path.resolve()
    with _naming(path):
        spool = tempfile.TemporaryFile(dir=next(filter(os.path.exists, target.parents)))  # noqa: SIM115
    try:
        with spool:
            yield spool
            spool.flush()
            spool.seek(0)
            with undone_on_failure() as undo, _naming(path):
                make_folder(target.parent, undo)
                _put(target, spool)
    except OSError as error:
        if error.errno in _NO_ROOM and not error.filename:
            raise refused_by_system(error, path) from None
        raise


def write_file(path: Path, content: str | bytes) -> None:
    with replacing_bytes(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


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
                write_file(path, content)


def edit_file(path: Path, content: bytes, undo: ExitStack) -> None:
    """The user's own file stays the same file, with its owner, hard links and access rules."""
    with _naming(path):
        undo.callback(_overwrite, path, path.read_bytes())
        _overwrite(path, content)


def make_folder(folder: Path, undo: ExitStack) -> None:
    for missing in reversed([place for place in (folder, *folder.parents) if not place.is_dir()]):
        undo.callback(_remove_if_empty, missing)
        missing.mkdir(exist_ok=True)


def _put(path: Path, spool: IO[bytes]) -> None:
    partial = temporary_path(path.parent)
    try:
        with open(partial, "xb") as file:
            shutil.copyfileobj(spool, file)
        with suppress(OSError, AttributeError):  # only root may give a file away, and Windows has no owners
            os.chown(partial, (old := path.stat()).st_uid, old.st_gid)
        with suppress(OSError):  # there may be no old file, or no modes on this file system
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _overwrite(path: Path, content: bytes) -> None:
    """Never empty in between, as it would be after an ordinary `open`."""
    if path.read_bytes() != content:
        with open(path, "r+b") as file:
            file.write(content)
            file.truncate()


def _restore(path: Path, content: bytes | None, mode: int | None) -> None:
    if content is None or mode is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != content:
        write_file(path, content)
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
