"""`harness evaluate` and `harness stats`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.options import flag
from harness.cli.output import finish, open_bench, show


@click.command()
@options.solutions
@options.selection
@options.repeatable(
    "--baseline",
    "SOLUTION",
    "Report speedups and the score over this solution, or over `reference`, `torch.compile` or "
    "`contest` (the dataset's own).",
)
@click.option(
    "--judge",
    type=click.Choice(["strict", "official"]),
    help="Which judge gives the verdict. Default: strict.",
)
@flag("--edge-cases", "Also judge valid inputs that the dataset lacks.")
@flag("--quick", "Only a few workloads, spanning the sizes.")
@flag("--fail-fast", "Stop at the first failure.")
@flag("--resume", "Reuse stored results whose code, data and settings are unchanged.")
@flag("--watch", "Run again whenever a source file is saved.")
@options.running
@options.limits
@click.option("--warmup", type=int, help="Untimed calls in each trial.")
@click.option("--iterations", type=int, help="Timed calls in each trial.")
@options.fresh_process
@flag("--no-cache", "Run the reference even if its outputs are cached.")
@flag("--time-reference", "Time the reference too.")
@flag("--no-compile", "On a CPU, do not check that the Triton kernels compile for the contest's GPU.")
@click.option(
    "--compile-for",
    metavar="sm_90,sm_100",
    help="Compile the Triton or CUDA kernels for these GPUs and report their resources.",
)
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one here.")
@flag("--breakdown", "Show each launch of a call, and the gaps between them.")
@options.verbose
@options.as_json
def evaluate(solutions: tuple[str, ...], watch: bool, **flags: Any) -> None:
    """Judge and time solutions on a dataset's workloads.

    SOLUTION is a folder with a config.toml (default: this one), a .toml, a solution JSON, name:NAME for
    one in the dataset, `bundled` for our own entries, or a bare .py file with --definition or --reference.
    """
    if watch:
        if "form" in flags:
            raise click.UsageError("--json prints one object, so it cannot be used with --watch.")
        with open_bench(flags) as bench:
            for report in bench.watch(*solutions, **flags):
                show(report)
    try:
        finish(Bench.evaluate, *solutions, **flags)
    except KeyboardInterrupt as interrupt:
        if not flags["ray"]:
            interrupt.add_note("the same command with --resume skips the finished workloads")
        raise


@click.command()
@click.argument("solution", required=False)
@click.option("--workload", metavar="UUID_PREFIX", required=True, help="The workload whose uuid starts so.")
@options.dataset
@options.definitions
@options.devices
@click.option("--output", metavar="NAME", help="Which output to describe. Default: the first.")
@flag("--mean", "Add the mean.")
@flag("--max-abs", "Add the largest magnitude.")
@flag("--nonfinite", "Add the count of NaNs and infinities.")
@flag("--per-head", "A row for each token and head.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Also draw them, on a log scale.")
@options.running
def stats(**flags: Any) -> None:
    """Print the reference's output as CSV: a row a token, with its standard deviation.

    With a SOLUTION, its statistics and its relative error stand beside the reference's.
    """
    finish(Bench.stats, **flags)
