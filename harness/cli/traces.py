"""`harness traces`."""

import sys
from collections import Counter
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

import click

from harness.cli.dataset_common import PROBLEMS_SHOWN
from harness.cli.output import replacing, say, warn
from harness.formats.errors import InputError
from harness.formats.text import counted
from harness.store import Store
from harness.store.traces import export_traces, import_traces, trace_files


@click.group("traces")
def command() -> None:
    """Move results between the store and the official JSONL format."""


@command.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
def import_command(paths: tuple[Path, ...]) -> None:
    """Add the results in trace files, folders of them or datasets. Each goes in once."""
    files = [file for path in paths for file in trace_files(path)]
    with Store.open() as store:
        outcome = import_traces(files, store)
    warn(*outcome.problems[:PROBLEMS_SHOWN], label="error")
    unread = f"; {len(outcome.problems)} could not be read" if outcome.problems else ""
    say(f"Imported {counted(outcome.added, 'result')}; {outcome.known} already in the store{unread}.")
    if outcome.problems:
        raise click.exceptions.Exit(2)


@command.command("export")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="FILE", help="A new file.  [default: print them]"
)
@click.option("--definition", "definitions", multiple=True, metavar="NAME", help="Only this one. Repeatable.")
@click.option("--solution", "solutions", multiple=True, metavar="NAME", help="Only this one. Repeatable.")
def export_command(out: Path | None, definitions: tuple[str, ...], solutions: tuple[str, ...]) -> None:
    """Write stored results as official traces, one a line."""
    if out and out.is_file():  # trace files are records that people append to, not output to be made again
        raise InputError("this file exists already", path=out, remedy="Name a new one.")
    skipped: Counter[str] = Counter()
    with Store.open(create=False) as store:
        traces = export_traces(store, definitions, solutions, skipped)
        count = 0
        if first := next(traces, None):
            with replacing(out) if out else nullcontext(sys.stdout) as stream:
                for trace in chain([first], traces):
                    # As bytes: JSONL is UTF-8 whatever the locale.
                    click.echo(trace.model_dump_json().encode(), file=stream)
                    count += 1
    for reason, number in skipped.items():
        say(f"Left out {counted(number, 'result')} {reason}.", err=True)
    if not count:
        raise InputError("no stored results to export", remedy="`harness leaderboard` shows what is stored.")
    say(f"Exported {counted(count, 'result')}.", err=True)
