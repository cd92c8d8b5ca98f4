"""Pieces that the reports on datasets share."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from harness.model.problem import Problem

WIDTH = 110


class Revision(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def revision(self) -> str | None: ...


def identity(source: Revision) -> dict[str, Any]:
    return {"dataset": source.label, "revision": source.revision}


def problems_json(problems: Iterable[Problem]) -> list[dict[str, Any]]:
    return [{"path": p.path, "line": p.line, "message": p.message, "remedy": p.remedy} for p in problems]


def wrapped(label: str, items: list[str]) -> Iterator[str]:
    """Comma-separated after `label`, breaking only between items."""
    line = label
    for index, item in enumerate(items):
        item += "," if index + 1 < len(items) else ""
        if len(line) > len(label) and len(line) + len(item) > WIDTH:
            yield line.rstrip()
            line = " " * len(label)
        line += f"{item} "
    yield line.rstrip()
