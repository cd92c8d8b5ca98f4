"""`harness sanitize` and `harness profile`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.output import finish


@click.command()
@options.solutions
@click.option(
    "--tool",
    "tools",
    type=click.Choice(["memcheck", "racecheck", "initcheck", "synccheck"]),
    multiple=True,
    help="Only this tool. Default: all four; on a CPU, memcheck.",
)
@options.selection
@options.flag("--edge-cases", "Also check valid inputs that the dataset lacks.")
@options.running
@options.as_json
def sanitize(solutions: tuple[str, ...], **flags: Any) -> None:
    """Run SOLUTION under compute-sanitizer, and give each fault once, with its kernel and line.

    It takes a few workloads that span the sizes, and for racecheck the two smallest of them. On a CPU,
    Triton's interpreter checks the bounds of every access.
    """
    finish(Bench.sanitize, *solutions, **flags)


@click.command()
@click.argument("solution", default=".")
@click.option("--workload", metavar="UUID_PREFIX", help="Default: the one of median size.")
@click.option("--baseline", metavar="SOLUTION", help="Profile this one too, side by side.")
@click.option("--out", metavar="FILE.ncu-rep", help="A new file for the report. Default: one in the cache.")
@options.dataset
@options.definitions
@options.any_operator
@options.devices
@options.running
@options.as_json
def profile(solution: str, **flags: Any) -> None:
    """Run SOLUTION's own launches under Nsight Compute, and say what bounds each.

    Where there are no counters to be had, it says why, and gives launches, gaps, registers and the floor.
    """
    finish(Bench.profile, solution, **flags)
