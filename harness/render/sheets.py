"""Tables of plain text, printed for a terminal, as Markdown or as CSV. Cells never become markup."""

import csv
import io
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from harness.formats.text import markdown_text, one_line

_LEAST_WIDTH = 19  # the longest official status
_FORMULA = re.compile(r"\s*[=+\-@]")


@dataclass
class Sheet:
    title: str
    caption: list[str]
    columns: list[str]
    right: set[str]  # the columns that hold numbers
    optional: tuple[str, ...] = ()  # the columns that a narrow terminal loses, in that order
    rows: list[list[str]] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)  # for each row: a colour, "dim" or nothing
    notes: list[str] = field(default_factory=list)

    def add(self, cells: list[str], style: str = "") -> None:
        self.rows.append(cells)
        self.styles.append(style)


def print_sheets(sheets: Iterable[Sheet]) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    blocks = []
    for sheet in sheets:
        lines = [click.style(one_line(sheet.title), bold=True)]
        lines += [click.style(one_line(line), dim=True) for line in sheet.caption]
        lines += _table(sheet, width) if sheet.rows else []
        blocks.append("\n".join([*lines, *map(one_line, sheet.notes)]))
    click.echo("\n\n".join(blocks))


def _table(sheet: Sheet, width: int) -> Iterator[str]:
    """Where it is too wide, it loses its optional columns, then the middle of its widest text."""
    rows = [[one_line(cell) for cell in row] for row in (sheet.columns, *sheet.rows)]
    widths = {number: max(cell_len(row[number]) for row in rows) for number in range(len(sheet.columns))}

    def excess() -> int:
        return sum(widths.values()) + 2 * (len(widths) - 1) - width

    for name in sheet.optional:
        if excess() > 0:
            del widths[sheet.columns.index(name)]
    while excess() > 0 and widths[widest := max(widths, key=widths.__getitem__)] > _LEAST_WIDTH:
        widths[widest] -= 1
    for row, style in zip(rows, ["head", *sheet.styles], strict=True):
        cells = [_fit(row[n], size, sheet.columns[n] in sheet.right) for n, size in widths.items()]
        colour = style if style in ("red", "green", "yellow") else None
        yield click.style("  ".join(cells).rstrip(), fg=colour, dim=style == "dim", underline=style == "head")


def _fit(text: str, width: int, right: bool) -> str:
    if cell_len(text) > width:  # the end is kept, since it holds the digest
        tail = set_cell_size(text[::-1], width // 2)[::-1]
        return f"{set_cell_size(text, width - width // 2 - 1)}…{tail}"
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def markdown(sheets: Iterable[Sheet]) -> str:
    blocks = []
    for sheet in sheets:
        blocks += [f"## {markdown_text(sheet.title)}", *map(markdown_text, sheet.caption)]
        if sheet.rows:
            rule = ["---:" if column in sheet.right else "---" for column in sheet.columns]
            lines = [
                map(markdown_text, sheet.columns),
                rule,
                *(map(markdown_text, row) for row in sheet.rows),
            ]
            blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
        if sheet.notes:
            blocks.append("\n".join(f"- {markdown_text(note)}" for note in sheet.notes))
    return "\n\n".join(blocks) + "\n"


def csv_text(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_csv_cell(record[column]) for column in columns] for record in records)
    return out.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = "; ".join(value)
    if isinstance(value, str):  # a spreadsheet takes a leading quote to mean "text, not a formula"
        return f"'{one_line(value)}" if _FORMULA.match(value) else one_line(value)
    return value
