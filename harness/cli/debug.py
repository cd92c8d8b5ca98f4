"""`harness debug`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.output import finish


@click.command()
@click.argument("solution", default=".")
@options.selection
@click.option(
    "--out", metavar="FOLDER", help="For the script, tensors and picture. Default: a new one in the cache."
)
@options.running
@options.limits
@options.as_json
def debug(solution: str, **flags: Any) -> None:
    """Say why SOLUTION is wrong.

    On the smallest workload that fails, it names the pattern in the error and draws where that lies. Then it
    shrinks the sizes, and writes a script that fails by itself until the kernel is fixed.
    """
    finish(Bench.debug, solution, **flags)
