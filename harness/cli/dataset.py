"""`harness dataset` and `harness regress`."""

from collections.abc import Callable
from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.main import Suggesting
from harness.cli.options import flag
from harness.cli.output import finish


def selection(command: Callable[..., Any]) -> Callable[..., Any]:
    """The dataset, as an argument or as the --dataset that other commands take, and what to take of it."""

    def once(context: click.Context, _parameter: click.Parameter, value: str | None) -> None:
        if value is not None and "dataset" in context.params:
            raise click.UsageError("Name the dataset once. To select a definition, use --definition.")
        context.params.update({} if value is None else {"dataset": value})

    hidden: dict[str, Any] = {"expose_value": False, "callback": once}
    command = options.definitions(options.workloads(command))
    command = click.option("--dataset", "named", metavar="D", help="The same as the argument.", **hidden)(
        command
    )
    return click.argument("given", metavar="[D]", required=False, **hidden)(command)


@click.group(cls=Suggesting)
def dataset() -> None:
    """Pull, list, add to, check and compare datasets.

    D, OLD and NEW are each a folder, `bundled` or hf:OWNER/NAME[@REVISION]. The default is $FIB_DATASET_PATH,
    or else `bundled`.
    """


@dataset.command()
@selection
@options.as_json
def pull(**flags: Any) -> None:
    """Download a hub dataset ahead of time, for use offline."""
    finish(Bench.pull_dataset, **flags)


@dataset.command("list")
@selection
@options.as_json
def list_(**flags: Any) -> None:
    """Show definitions, signatures and sizes, or a definition's workloads."""
    finish(Bench.list_dataset, **flags)


@dataset.command()
@click.argument("folder")
@click.option("--name", metavar="NAME", help="The definition's. Default: that of the reference's file.")
@options.any_operator
@options.devices
@options.timeout
@options.as_json
def add(**flags: Any) -> None:
    """Keep any operator in FOLDER as official files.

    The reference is run once at each size, to learn the shapes and types of its outputs.
    """
    finish(Bench.add_to_dataset, **flags)


@dataset.command()
@selection
@flag("--run", "Also run and judge the references. This executes the dataset's code.")
@flag("--strict", "Exit with status 1 on warnings too.")
@options.devices
@options.seed
@options.timeout
@options.verbose
@options.as_json
def check(**flags: Any) -> None:
    """Report every fault in one pass. Without --run, none of the dataset's code is executed."""
    finish(Bench.check_dataset, **flags)


@dataset.command()
@click.argument("old")
@click.argument("new")
@options.definitions
@flag("--exit-code", "Exit with status 1 if a change can alter a verdict.")
@options.verbose
@options.as_json
def diff(**flags: Any) -> None:
    """Say what changed between two revisions, and which of it matters. Either may be a lock file."""
    finish(Bench.diff_datasets, **flags)


@dataset.command(short_help="Record a revision in a small file, for `harness regress`.")
@click.argument("dataset", metavar="D")
@options.solutions
@click.option("--out", type=click.Path(dir_okay=False), help="The file to write. Default: dataset.lock.")
@options.definitions
@flag("--no-run", "Record fingerprints only, and execute nothing.")
@options.devices
@options.seed
@options.timeout
@options.as_json
def lock(solutions: tuple[str, ...], **flags: Any) -> None:
    """Record a revision in a small file that `harness regress` takes as OLD.

    It holds fingerprints, the references' statistics, and each SOLUTION's verdicts and times.
    """
    finish(Bench.lock_dataset, *solutions, **flags)


@click.command()
@click.argument("old")
@click.argument("new")
@options.solutions
@options.definitions
@options.workloads
@options.devices
@click.option(
    "--seed", type=int, metavar="N", help="Seeds the random inputs. Default: the lock file's, else 0."
)
@options.timeout
@click.option(
    "--tolerance",
    type=float,
    metavar="X",
    help="How far a reference's output may move, relative to its norm. Default: 0.001.",
)
@click.option("--markdown", type=click.Path(dir_okay=False), help="Also write the report as Markdown.")
@click.option("--junit", type=click.Path(dir_okay=False), help="Also write the report as JUnit XML.")
@options.verbose
@options.as_json
def regress(old: str, new: str, solutions: tuple[str, ...], **flags: Any) -> None:
    """Run what changed between two revisions of a dataset, and say what moved.

    OLD may be a file from `harness dataset lock`. With no SOLUTION, only the references are run. A SOLUTION
    that is not the locked one is judged on every workload.
    Exit status: 0 no regression; 1 a regression; 3 none, but something could not be run or compared.
    """
    finish(Bench.regress, old, new, *solutions, **flags)
