"""`harness tune`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.output import finish


@click.command()
@click.argument("solution", default=".")
@options.repeatable(
    "--param", "NAME=V1,V2,...", "A constant and the values to try. Several give every combination."
)
@click.option("--budget", type=float, metavar="S", help="Seconds for the whole search.")
@options.flag("--write", "Put the best values into the source files.")
@options.selection
@options.seed
@click.option(
    "--timeout",
    type=float,
    metavar="S",
    help="Seconds for a variant on a workload. Default: from the original's.",
)
@options.as_json
def tune(**flags: Any) -> None:
    """Find the fastest values for SOLUTION's constants.

    They are module-level names in Python and Triton, and #define or constexpr ones in CUDA.
    """
    finish(Bench.tune, **flags)
