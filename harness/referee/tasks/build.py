"""Only whether the solutions build. No reference runs."""

from harness.model.result import Outcome
from harness.referee.run import Run


def build(run: Run) -> Outcome:
    run.build()
    return run.outcome()
