"""Temporary files and folders. Each names its process, so a later run clears what a killed one left."""

import hashlib
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_cleared: set[Path] = set()  # a cache's folder is written to often, and is slow to list


def temporary_path(folder: Path) -> Path:
    if folder not in _cleared:
        _cleared.add(folder)
        clear_abandoned(folder)
    return folder / f"{_prefix()}{os.getpid()}-{os.urandom(6).hex()}"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = temporary_path(Path(tempfile.gettempdir()).resolve())
    folder.mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(folder: Path | None = None) -> None:
    """By default in the system's temporary folder."""
    pattern = re.compile(rf"{re.escape(_prefix())}(\d{{1,9}})-[0-9a-f]{{12}}")
    with suppress(OSError):
        for item in list(os.scandir(folder or tempfile.gettempdir())):
            if (found := pattern.fullmatch(item.name)) and not _is_running(int(found[1])):
                with suppress(OSError):  # another user's, or another run was quicker
                    (shutil.rmtree if item.is_dir(follow_symlinks=False) else os.unlink)(item.path)


def _prefix() -> str:
    """A process id means nothing on another machine or in another container, which may share the folder."""
    where = f"{platform.node()} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"
    return f".harness-{hashlib.sha256(os.fsencode(where)).hexdigest()[:8]}-"


def _is_running(pid: int) -> bool:
    import psutil

    return bool(psutil.pid_exists(pid))
