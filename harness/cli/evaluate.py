"""`harness evaluate`: its options. The work is in `evaluation`, which loads while the processes start."""

import re
from contextlib import ExitStack, closing
from typing import Any

import click

from harness.backends.worker import Worker
from harness.cli import options
from harness.gpu.devices import choose_devices


def _targets(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[str]:
    targets = [target.strip() for target in text.split(",")] if text is not None else []
    if not all(re.fullmatch(r"sm_\d{2,3}", target) for target in targets):
        raise click.BadParameter("give architectures such as sm_90,sm_100")
    return targets


@click.command("evaluate")
@click.argument("solutions", metavar="[SOLUTION]...", nargs=-1)
@options.dataset
@options.definitions
@options.workloads
@options.device_names
@click.option(
    "--baseline",
    "baselines",
    metavar="SOLUTION",
    multiple=True,
    help="Report speedups and the score over this solution; `contest` is the dataset's own.",
)
@click.option(
    "--judge",
    type=click.Choice(["strict", "official"]),
    help="Which judge gives the verdict. Default: strict.",
)
@click.option("--edge-cases", is_flag=True, help="Also judge valid inputs that the dataset lacks.")
@click.option("--quick", is_flag=True, help="Only a few workloads, spanning the sizes.")
@click.option("--fail-fast", is_flag=True, help="Stop at the first failure.")
@click.option(
    "--resume", is_flag=True, help="Reuse stored results whose code, data and settings are unchanged."
)
@click.option("--watch", is_flag=True, help="Run again whenever a source file is saved.")
@options.seed
@options.timeout
@options.normalize_keys
@click.option(
    "--atol", type=options.FiniteRange(0), help="This and the next six override the track's settings."
)
@click.option("--rtol", type=options.FiniteRange(0))
@click.option(
    "--matched-ratio", type=options.FiniteRange(0, 1), help="Share of elements that must be within them."
)
@click.option(
    "--error-limit", type=options.FiniteRange(0), help="Relative L2 error allowed per token and per state."
)
@click.option("--trials", type=click.IntRange(1))
@click.option("--warmup", type=click.IntRange(0))
@click.option("--iterations", type=click.IntRange(1))
@click.option("--fresh-process", is_flag=True, help="A new process for each workload, as in the contest.")
@click.option("--no-cache", is_flag=True, help="Run the reference even if its outputs are cached.")
@click.option("--time-reference", is_flag=True, help="Time the reference too.")
@click.option(
    "--compile-for",
    metavar="sm_90,sm_100",
    callback=_targets,
    help="Compile the Triton kernels for these GPUs and report their resources.",
)
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster; `local` starts one here.")
@click.option("--breakdown", is_flag=True, help="Show each launch of a call, and the gaps between them.")
@click.option("-v", "--verbose", is_flag=True, help="Spell out every failure, with its log.")
@options.as_json
@click.pass_context
def command(context: click.Context, /, **arguments: Any) -> None:
    """Judge and time solutions on a dataset's workloads.

    SOLUTION is a folder with a config.toml (default: this one), a .toml, a solution JSON, name:NAME for
    one in the dataset, `bundled` for our own entries, or a bare .py file with --definition.
    """
    ray, names = arguments["ray"], arguments.pop("devices")
    if arguments["watch"] and arguments["as_json"]:
        raise click.UsageError("--json prints one object, so it cannot be used with --watch.")
    if arguments["resume"] and ray:
        raise click.UsageError(
            "--resume matches results by this machine's GPU, so it cannot be used with --ray."
        )
    if ray and names:
        raise click.UsageError("With --ray the cluster's devices are used; leave --device out.")
    devices = choose_devices(names)
    with ExitStack() as stack:
        started = {d: stack.enter_context(closing(Worker(d, 1))) for d in ([] if ray else devices)}
        from harness.cli import evaluation

        status = evaluation.run(arguments | {"devices": devices}, started)
    context.exit(status)
