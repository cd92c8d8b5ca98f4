"""Tables of plain text, printed for a terminal, as Markdown or as CSV. Cells never become markup."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.report.text import one_line

_FORMULA = re.compile(r"\s*[=+\-@]")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=www)\.")


@dataclass
class Sheet:
    title: str
    caption: list[str]
    columns: list[str]
    right: set[str]  # the columns that hold numbers
    rows: list[list[str]] = field(default_factory=list)
    styles: list[str] = field(default_factory=list)  # a terminal style for each row
    notes: list[str] = field(default_factory=list)

    def add(self, cells: list[str], style: str = "") -> None:
        self.rows.append(cells)
        self.styles.append(style)


def print_sheets(sheets: Iterable[Sheet]) -> None:
    from rich import box  # slow to import, and other formats do without it
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)
    for number, sheet in enumerate(sheets):
        if number:
            console.print()
        console.print(Text(one_line(sheet.title), style="bold"))
        for line in sheet.caption:
            console.print(Text(one_line(line), style="dim"))
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in sheet.columns:
            numeric = column in sheet.right
            table.add_column(Text(one_line(column)), justify="right" if numeric else "left", overflow="fold")
        for row, style in zip(sheet.rows, sheet.styles, strict=True):
            table.add_row(*(Text(one_line(cell)) for cell in row), style=style)
        if sheet.rows:
            console.print(table)
        for line in sheet.notes:
            console.print(Text(one_line(line)))


def markdown(sheets: Iterable[Sheet]) -> str:
    blocks = []
    for sheet in sheets:
        blocks += [f"## {_escape(sheet.title)}", *map(_escape, sheet.caption)]
        if sheet.rows:
            rule = ["---:" if column in sheet.right else "---" for column in sheet.columns]
            lines = [map(_escape, sheet.columns), rule, *(map(_escape, row) for row in sheet.rows)]
            blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
        if sheet.notes:
            blocks.append("\n".join(f"- {_escape(note)}" for note in sheet.notes))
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


def _escape(text: str) -> str:
    text = _MARKDOWN.sub(r"\\\g<0>", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
