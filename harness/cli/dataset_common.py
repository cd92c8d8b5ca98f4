"""What `dataset` and `regress` share."""

import click

from harness.cli.output import say, warn
from harness.model.problem import Problem

PROBLEMS_SHOWN = 10

verbose_option = click.option("--verbose", "-v", is_flag=True, help="Leave nothing out.")


def finish(problems: list[Problem], status: int = 0) -> None:
    """Say what was skipped, and exit. A run that skipped something never exits with 0."""
    warn(*problems[:PROBLEMS_SHOWN], label="skipped")
    if rest := problems[PROBLEMS_SHOWN:]:
        say(f"And {len(rest)} more. `harness dataset check -v` lists them.", err=True)
    raise click.exceptions.Exit(status or (3 if problems else 0))
