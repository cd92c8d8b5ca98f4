"""Pieces that the reports on datasets share."""

import json
import math
from collections.abc import Container, Iterable, Iterator
from typing import Any, Protocol

from harness.formats.text import one_line
from harness.model.problem import Problem

WIDTH = 110


def as_text(lines: Iterable[str]) -> str:
    """Each line stays one line, whatever names it holds."""
    return "\n".join(map(one_line, lines))


def strict_json(document: dict[str, Any]) -> str:
    """ASCII, so that it survives any terminal's encoding, with "NaN" and "Infinity" as strings."""
    return json.dumps(_finite(document), indent=2, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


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


def columns(rows: list[list[str]], right: Container[int] = ()) -> Iterator[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        )
        yield f"  {'  '.join(padded)}".rstrip()
