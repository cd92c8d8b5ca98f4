"""`harness regress`: what a dataset update broke."""

from contextlib import ExitStack
from pathlib import Path

import click

from harness.cli import options
from harness.cli.dataset_common import finish, verbose_option
from harness.cli.observe import Observer, resolve_entrants
from harness.cli.output import ReportFile, replacing
from harness.dataset.load import has_prefix
from harness.formats.errors import InputError, suggest
from harness.regression.diff import Diff, diff
from harness.regression.events import TOLERANCE, compare
from harness.regression.lock import open_revisions
from harness.regression.matching import Match
from harness.render.dataset_common import as_text, strict_json
from harness.render.regress import regress_json, regress_junit, regress_lines, regress_markdown


@click.command("regress")
@click.argument("old")
@click.argument("new")
@click.argument("solutions", nargs=-1, metavar="[SOLUTION...]")
@options.definitions
@options.workloads
@options.devices
@click.option(
    "--seed", type=int, metavar="N", help="Seeds the random inputs. Default: the lock file's, else 0."
)
@options.timeout
@click.option(
    "--tolerance",
    type=options.FiniteRange(0),
    default=TOLERANCE,
    show_default=True,
    metavar="X",
    help="How far a reference's output may move, relative to its norm.",
)
@click.option("--markdown", type=ReportFile(), metavar="FILE", help="Also write the report as Markdown.")
@click.option("--junit", type=ReportFile(), metavar="FILE", help="Also write the report as JUnit XML.")
@verbose_option
@options.as_json
def command(
    old: str,
    new: str,
    solutions: tuple[str, ...],
    definitions: tuple[str, ...],
    workloads: tuple[str, ...],
    devices: list[str],
    seed: int | None,
    timeout_s: float | None,
    tolerance: float,
    markdown: Path | None,
    junit: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Run what changed between two revisions of a dataset, and say what moved.

    OLD may be a file from `harness dataset lock`. With no SOLUTION, only the references are run.
    Exit status: 0 no regression; 1 a regression; 3 none, but something could not be run or compared.
    """
    before, after, locked_seed = open_revisions(old, new, definitions)
    if solutions and after.dataset is None:
        raise InputError(
            "a solution cannot be run on a lock file", path=new, remedy="Give the lock file as OLD."
        )
    entrants = resolve_entrants(solutions, after.dataset) if after.dataset else []
    found = diff(before, after)
    matches = _affected(found, workloads)
    with ExitStack() as stack:  # opened first, so that a bad path does not cost the run
        forms = ((markdown, regress_markdown), (junit, regress_junit))
        files = [(stack.enter_context(replacing(path)), render) for path, render in forms if path]
        observer = Observer(devices, (locked_seed or 0) if seed is None else seed, timeout_s)
        observer.observe_update(before, after, matches, entrants)
        regression = compare(found, matches, tolerance)
        for file, render in files:
            file.write(render(regression))
    click.echo(
        strict_json(regress_json(regression)) if as_json else as_text(regress_lines(regression, verbose))
    )
    finish(regression.problems, regression.exit_status)


def _affected(found: Diff, prefixes: tuple[str, ...]) -> list[Match]:
    uuids = [entry.uuid for entry in (*found.new.entries, *found.old.entries)]
    for prefix in prefixes:
        if not any(has_prefix(uuid, prefix) for uuid in uuids):
            remedy = suggest(
                prefix, {uuid[: len(prefix)] for uuid in uuids}, "`harness dataset diff -v` lists them."
            )
            raise InputError(f'no workload\'s uuid starts with "{prefix}"', remedy=remedy)
    return [
        match
        for part in found.definitions
        for match in part.affected
        if not prefixes
        or any(has_prefix(e.uuid, prefix) for e in (match.old, match.new) if e for prefix in prefixes)
    ]
