"""`harness leaderboard`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from harness.cli import options
from harness.cli.dataset_common import finish
from harness.cli.output import ReportFile, format_options, replacing, say, warn
from harness.dataset.load import Dataset, open_dataset
from harness.formats.errors import InputError
from harness.leaderboard.history import open_history
from harness.leaderboard.ranking import rank
from harness.render import leaderboard as report
from harness.render.dataset_common import strict_json
from harness.render.sheets import markdown, print_sheets
from harness.solutions.entry import Entry
from harness.solutions.resolve import resolve_baselines, resolve_entries


@click.command("leaderboard")
@click.argument("arguments", metavar="[SOLUTION]...", nargs=-1)
@options.dataset
@options.definitions
@click.option(
    "--baseline",
    "given_baselines",
    metavar="SOLUTION",
    multiple=True,
    help="Score against this. Default: the dataset's baseline.",
)
@click.option(
    "--evaluate", is_flag=True, help="First evaluate whatever lacks current results on this machine."
)
@options.devices
@click.option(
    "--top",
    type=click.IntRange(1),
    default=25,
    metavar="N",
    help="Rows in each table. Default: 25. JSON and CSV have all.",
)
@format_options
@click.option(
    "--html",
    type=ReportFile(),
    metavar="FILE",
    help="Also write one self-contained page.",
)
def command(
    arguments: tuple[str, ...],
    dataset: str | None,
    definitions: tuple[str, ...],
    given_baselines: tuple[str, ...],
    evaluate: bool,
    devices: list[str],
    top: int,
    form: str | None,
    html: Path | None,
) -> None:
    """Rank the stored results, and the dataset's own traces, by the contest's formula.

    Any SOLUTION given, like any in the dataset, is listed as unmeasured until it has results.
    """
    data = open_dataset(dataset)
    names = [data.definition(name).name for name in definitions]
    entries = resolve_entries(arguments, data, names) if arguments else []
    baselines = resolve_baselines(given_baselines, data, names)
    warn(*(warning for entry in (*entries, *baselines) for warning in entry.warnings))
    status = _evaluate(data, names, entries, baselines, devices) if evaluate else 0
    with open_history(data) as history:
        leaderboard = rank(
            history.snapshot,
            data,
            definitions=names,
            baselines=[entry.solution for entry in baselines],
            expected=[entry.solution for entry in (*entries, *baselines)],
        )
        if html:
            from harness.render.page import render_page  # Jinja is slow to import

            with replacing(html) as stream:
                stream.write(render_page(leaderboard, history, data, top))
    if form == "json":
        click.echo(strict_json(report.as_json(leaderboard)))
    elif form == "csv":
        click.echo(report.as_csv(leaderboard), nl=False)
    elif form == "markdown":
        click.echo(markdown(report.sheets(leaderboard, top)), nl=False)
    else:
        print_sheets(report.sheets(leaderboard, top))
    if html:
        say(f"Wrote {html}", err=True)
    finish(data.problems, status)


def _evaluate(
    dataset: Dataset, names: Sequence[str], entries: list[Entry], baselines: list[Entry], devices: list[str]
) -> int:
    from harness.cli.sweep import sweep  # ranking alone does without the runner
    from harness.contest.summary import exit_status
    from harness.gpu.devices import hardware_name
    from harness.leaderboard.gaps import missing_jobs

    names = names or list(dataset.definitions)
    listed = [Entry(s, f"name:{s.name}") for s in dataset.solutions.values() if s.definition in names]
    if not (listed or entries or baselines):
        remedy = "Name the folders that hold your entries, or `bundled`."
        raise InputError("this dataset has no solutions to evaluate", path=dataset.label, remedy=remedy)
    chosen = {name: baseline for name in names if (baseline := dataset.baseline(name))}
    chosen |= {entry.solution.definition: entry.solution for entry in baselines}
    with open_history(dataset) as history:
        before = rank(history.snapshot, dataset, definitions=names)
    solutions = [entry.solution for entry in (*listed, *entries)]
    jobs = missing_jobs(before, dataset, solutions, list(chosen.values()), hardware_name(devices[0]))
    finished = sweep(jobs, devices, dataset, entries=[*listed, *baselines, *entries]) if jobs else []
    results = [result for _, outcome in finished for result in outcome.results]
    tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(r.verdict for r in results).items())
    say(f"Evaluated: {tally}." if results else "Every result is current.", err=True)
    return exit_status(results)
