"""Calling a Bench for a command, and printing what it reports."""

from __future__ import annotations

import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from harness.bench import Bench
from harness.formats.text import one_line, printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from harness.render.report import Report

_bars: list[Progress] = []  # the one on show, if any


def finish(method: Callable[..., Report], /, *arguments: Any, form: str | None = None, **flags: Any) -> None:
    with open_bench(flags) as bench:
        report = method(bench, *arguments, **flags)
    show(report, form)
    raise click.exceptions.Exit(report.exit_status)


@contextmanager
def open_bench(flags: dict[str, Any]) -> Iterator[Bench]:
    """Takes the Bench's own flags out of `flags`. Inside the block, its notices go to standard error."""
    log, handler = logging.getLogger("harness"), _Notices()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    progress = _advance if sys.stderr.isatty() else None
    try:
        with Bench(
            devices=flags.pop("devices", ()), ray=flags.pop("ray", None), on_progress=progress
        ) as bench:
            yield bench
    finally:
        _clear_bar()
        log.removeHandler(handler)


def show(report: Any, form: str | None = None) -> None:
    from harness.render.report import strict_json

    _clear_bar()
    if form == "json":
        click.echo(strict_json(report.to_dict()))
    elif form:
        click.echo(getattr(report, f"to_{form}")(), nl=False)
    elif text := report._text(shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize):
        click.echo(text)
    for remark in report._remarks:
        click.echo(remark, err=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        click.echo(label + printable(record.getMessage()), err=True)


def _advance(done: int, total: int, definition: str) -> None:
    from rich import progress
    from rich.console import Console

    if not _bars:
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
        label = progress.TextColumn("{task.description}", markup=False)
        _bars.append(
            progress.Progress(
                *columns, label, console=Console(stderr=True), transient=True, refresh_per_second=4
            )
        )
        _bars[0].add_task("")
        _bars[0].start()
    _bars[0].update(_bars[0].task_ids[0], completed=done, total=total, description=one_line(definition))


def _clear_bar() -> None:
    while _bars:
        _bars.pop().stop()
