"""`harness init`, `pack` and `submit`."""

from typing import Any

import click

from harness.bench import Bench
from harness.cli import options
from harness.cli.options import flag
from harness.cli.output import finish


@click.command()
@click.argument("definition")
@click.argument("folder", type=click.Path(), required=False)
@options.dataset
@click.option("--name", help="The solution's name. Default: AUTHOR-DEFINITION.")
@click.option("--author", help="Your team. Default: git's user.name.")
@click.option("--language", type=click.Choice(["triton", "cuda", "python"]), help="Default: triton.")
def init(**flags: Any) -> None:
    """Write a starter entry for DEFINITION into FOLDER (default: ./DEFINITION).

    It is laid out as the contest's starter kit is, and passes `harness evaluate` as written. The contest's
    definitions get a plain kernel in Triton or CUDA; others, and --language python, get the reference.
    No file is ever overwritten.
    """
    finish(Bench.init, **flags)


@click.command()
@click.argument("solution", metavar="[SOLUTION]", default=".")
@click.option("--out", type=click.Path(), metavar="FILE", help="Default: solution.json.")
@options.dataset
@click.option(
    "--definition", metavar="NAME", help="Pick one of several entries, or say what a .py file is for."
)
def pack(**flags: Any) -> None:
    """Write SOLUTION as the official JSON, and list what went in and what did not.

    Nothing is run. Whatever would stop `harness submit` is shown as a warning.
    """
    finish(Bench.pack, **flags)


@click.command()
@options.solutions
@click.option(
    "--repo", required=True, metavar="FOLDER", help="The git repository; it is made if there is none."
)
@click.option("--tag", required=True, metavar="TAG", help="A new tag, such as submission-v1.")
@flag("--push", "Push the tag and the current branch.")
@click.option("--remote", metavar="NAME", help="Where --push goes. Default: origin.")
@flag("--dry-run", "Check and evaluate, and leave the repository as it is.")
@options.dataset
@options.definitions
@options.devices
@flag("--quick", "Evaluate only a few workloads, spanning the sizes.")
@flag("--rules-only", "Check the rules and tag, with no evaluation.")
@options.repeatable("--override", "RULE", "Go on though this rule is broken. The tag's message says so.")
@options.timeout
@options.fresh_process
@flag("--packed", "Also commit packed_solution.json, which the contest reads as it is.")
@flag("--allow-unjudged", "Go on when workloads cannot be judged here. A failure still stops it.")
def submit(solutions: tuple[str, ...], **flags: Any) -> None:
    """Lay entries out as the contest reads them, check its rules, evaluate them, then commit and tag.

    What is evaluated is what the contest would pack from the tag. Any failure stops it before the
    repository is touched. No tag is ever moved, and your other changes stay as they are.
    """
    finish(Bench.submit, *solutions, **flags)
