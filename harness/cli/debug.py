"""`harness debug`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.output import finish


@click.command()
@click.argument("solution", default=".")
@options.dataset
@options.definitions
@options.workloads
@options.reference
@options.inputs
@options.axes
@options.devices
@click.option(
    "--out", metavar="FOLDER", help="For the script, tensors and picture. Default: a new one in the cache."
)
@options.seed
@options.timeout
@options.normalize_keys
@click.option("--atol", type=float, help="This and the next four override the track's settings.")
@click.option("--rtol", type=float)
@click.option("--matched-ratio", type=float)
@click.option("--error-limit", type=float)
@click.option("--trials", type=int)
@options.as_json
def debug(solution: str, **flags: Any) -> None:
    """Say why SOLUTION is wrong.

    On the smallest workload that fails, it names the pattern in the error and draws where that lies. Then it
    shrinks the sizes, and writes a script that fails by itself until the kernel is fixed.
    """
    finish(Bench.debug, solution, **flags)
