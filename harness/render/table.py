"""The one table: plain text, for a terminal, Markdown, HTML or CSV. Cells never become markup.

Columns are padded here, since rich's tables take ten times as long as the rest of `dataset list`.
"""

import csv
import html
import io
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from harness.files.text import markdown_text, one_line

_LEAST_WIDTH = 19  # the longest official status
_FORMULA = re.compile(r"\s*[=+\-@]")


@dataclass
class Table:
    columns: Sequence[str] = ()
    right: Container[str] = ()  # the columns that hold numbers
    title: str = ""
    caption: Sequence[str] = ()
    optional: Sequence[str] = ()  # the columns that a narrow terminal loses, in that order
    notes: list[str] = field(default_factory=list)
    rows: list[tuple[Sequence[str], str, Sequence[str]]] = field(default_factory=list)

    def add(self, cells: Sequence[str], style: str = "", details: Sequence[str] = ()) -> None:
        """`style` is a colour or "dim". `details` are lines that a terminal shows under the row."""
        self.rows.append((cells, style, details))

    def lines(self, width: int) -> Iterator[str]:
        yield from [click.style(one_line(self.title), bold=True)] if self.title else ()
        yield from (click.style(one_line(line), dim=True) for line in self.caption)
        rows = [(self.columns, "head", ()), *self.rows] if self.rows else []
        texts = [[one_line(cell) for cell in cells] for cells, _, _ in rows]
        widths = self._widths(texts, width) if rows else {}
        for text, (_, style, details) in zip(texts, rows, strict=True):
            line = "  ".join(_fit(text[n], size, self.columns[n] in self.right) for n, size in widths.items())
            colour = None if style in ("", "dim", "head") else style
            yield click.style(line.rstrip(), fg=colour, dim=style == "dim", underline=style == "head")
            yield from map(one_line, details)
        yield from map(one_line, self.notes)

    def markdown(self) -> str:
        blocks = [f"## {markdown_text(self.title)}", *map(markdown_text, self.caption)]
        if self.rows:
            head, *body = (map(markdown_text, row) for row in (self.columns, *(row[0] for row in self.rows)))
            rule = ["---:" if column in self.right else "---" for column in self.columns]
            blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *body)))
        if self.notes:
            blocks.append("\n".join(f"- {markdown_text(note)}" for note in self.notes))
        return "\n\n".join(blocks)

    def html(self) -> str:
        def tags(name: str, texts: Iterable[str]) -> str:
            return "".join(f"<{name}>{html.escape(one_line(text))}</{name}>" for text in texts if text)

        rows = [tags("th", self.columns), *(tags("td", (c or " " for c in row[0])) for row in self.rows)]
        table = f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>" if self.rows else ""
        return tags("h4", [self.title]) + tags("p", self.caption) + table + tags("p", self.notes)

    def _widths(self, rows: list[list[str]], width: int) -> dict[int, int]:
        """Where it is too wide, it loses its optional columns, then the middle of its widest text."""
        widths = {number: max(map(cell_len, column)) for number, column in enumerate(zip(*rows, strict=True))}

        def excess() -> int:
            return sum(widths.values()) + 2 * (len(widths) - 1) - width

        for name in self.optional:
            if excess() > 0:
                del widths[self.columns.index(name)]
        while self.title and excess() > 0 and max(widths.values()) > _LEAST_WIDTH:
            widths[max(widths, key=widths.__getitem__)] -= 1
        return widths


def _fit(text: str, width: int, right: bool) -> str:
    if cell_len(text) > width:  # the end is kept, since it holds the digest
        tail = set_cell_size(text[::-1], width // 2)[::-1]
        return f"{set_cell_size(text, width - width // 2 - 1)}…{tail}"
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def csv_text(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_csv_cell(record.get(column)) for column in columns] for record in records)
    return out.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = "; ".join(value)
    if isinstance(value, str):  # a spreadsheet takes a leading quote to mean "text, not a formula"
        return f"'{one_line(value)}" if _FORMULA.match(value) else one_line(value)
    return value
