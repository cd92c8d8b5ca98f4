"""The cache folder: what it holds, and keeping the references' part under its cap."""

import math
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness import home
from harness.formats.errors import InputError

PARTS = ("references", "builds", "digests")
_DEFAULT_CAP_GB = 16.0


@dataclass(frozen=True)
class Usage:
    files: int
    bytes: int


def reference_folder() -> Path:
    return home.cache_folder() / "references"


def cap_bytes() -> int:
    text = os.environ.get("HARNESS_CACHE_GB") or str(_DEFAULT_CAP_GB)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise InputError(f"$HARNESS_CACHE_GB is {text!r}", remedy="Set it to a number of gigabytes, such as 16.")


def make_room(needed: int) -> bool:
    """Drop the least recently used references until `needed` more bytes fit. False if they never could."""
    room = cap_bytes() - needed
    if room < 0:
        return False
    reference_folder().mkdir(parents=True, exist_ok=True)
    for path, status in sorted(_files(reference_folder()), key=lambda file: -file[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
    return True


def usage(part: str) -> Usage:
    files = _files(home.cache_folder() / part)
    return Usage(len(files), sum(status.st_size for _, status in files))


def clear(part: str) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(home.cache_folder() / part)


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    files = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # another run dropped it
                files.append((Path(parent, name), Path(parent, name).lstat()))
    return files
