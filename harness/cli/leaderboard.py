"""`harness leaderboard` and `harness compare`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.output import finish


@click.command()
@options.solutions
@options.dataset
@options.definitions
@options.repeatable("--baseline", "SOLUTION", "Score against this. Default: the dataset's baseline.")
@options.flag("--evaluate", "First evaluate whatever lacks current results on this machine.")
@options.devices
@click.option("--top", type=int, metavar="N", help="Rows in each table. Default: 25. JSON and CSV have all.")
@options.table_forms
@click.option(
    "--html", type=click.Path(dir_okay=False), metavar="FILE", help="Also write one self-contained page."
)
@options.flag(
    "--sources", "Put the solutions' sources on that page, and the logs and messages that quote them."
)
def leaderboard(solutions: tuple[str, ...], **flags: Any) -> None:
    """Rank the stored results, and the dataset's own traces, by the contest's formula.

    Any SOLUTION given, like any in the dataset, is listed as unmeasured until it has results.
    """
    finish(Bench.leaderboard, *solutions, **flags)


@click.command()
@click.argument("a")
@click.argument("b", required=False)
@options.dataset
@options.definitions
@options.table_forms
def compare(**flags: Any) -> None:
    """Compare the stored results of A and B, workload by workload. Nothing is run.

    Each is a solution's NAME (its latest version), NAME~1 (the version before), NAME@DIGEST as the
    leaderboard shows it, or a SOLUTION as `harness evaluate` takes it. A alone is compared with its version
    before.
    """
    finish(Bench.compare, **flags)
