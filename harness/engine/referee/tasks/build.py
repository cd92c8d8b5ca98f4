"""Only whether the solutions build. No reference runs."""

from harness.engine.referee.run import Run
from harness.schema.result import Outcome


def build(run: Run) -> Outcome:
    run.build()
    return run.outcome()
