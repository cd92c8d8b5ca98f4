"""Writing a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from harness.formats.errors import InputError, refused_by_system

_INPUT_SUFFIXES = (".py", ".toml", ".json", ".jsonl", ".lock")


def require_report_target(path: Path) -> None:
    """Left without its value, an option that names a report's file takes the SOLUTION after it."""
    if os.path.isfile(path) and path.suffix.lower() in _INPUT_SUFFIXES:
        raise InputError("the report would overwrite this file", path=path, remedy="Name another file.")


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The old file stays whole until the new one is."""
    if path.exists() and not path.is_file():  # a pipe or a terminal; for a folder, `open` says so
        with open(path, "w", encoding="utf-8", newline="\n") as stream:
            yield stream
        return
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=target.parent, prefix=".harness-")
    except OSError as error:
        raise refused_by_system(error, path) from None
    with scratch as folder:
        with open(Path(folder, "new"), "w", encoding="utf-8", newline="\n") as stream:
            yield stream
        os.replace(stream.name, target)
