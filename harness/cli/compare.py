"""`harness compare`."""

import click

from harness.cli import options
from harness.cli.dataset_common import finish
from harness.cli.output import format_options
from harness.dataset.load import open_dataset
from harness.leaderboard.comparison import compare
from harness.leaderboard.history import open_history
from harness.leaderboard.ranking import rank
from harness.render import comparison as report
from harness.render.dataset_common import strict_json
from harness.render.sheets import markdown, print_sheets


@click.command("compare")
@click.argument("first", metavar="A")
@click.argument("second", metavar="[B]", required=False)
@options.dataset
@options.definitions
@format_options
def command(
    first: str, second: str | None, dataset: str | None, definitions: tuple[str, ...], form: str | None
) -> None:
    """Compare the stored results of A and B, workload by workload. Nothing is run.

    Each is a solution's NAME (its latest version), NAME~1 (the version before), NAME@DIGEST as the
    leaderboard shows it, or a SOLUTION as `harness evaluate` takes it. A alone is compared with its version
    before.
    """
    if second is None:
        first, second = f"{first}~1", first
    data = open_dataset(dataset)
    names = [data.definition(name).name for name in definitions]
    with open_history(data) as history:
        boards = rank(history.snapshot, data, definitions=names).boards
    comparisons = compare(first, second, boards, data, names)
    if form == "json":
        click.echo(strict_json(report.as_json(comparisons)))
    elif form == "csv":
        click.echo(report.as_csv(comparisons), nl=False)
    elif form == "markdown":
        click.echo(markdown(map(report.sheet, comparisons)), nl=False)
    else:
        print_sheets(map(report.sheet, comparisons))
    finish(data.problems)
