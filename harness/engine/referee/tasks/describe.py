"""Per-token statistics of the reference's outputs and each solution's. Nothing is timed."""

from collections.abc import Sequence

from torch import Tensor

from harness.engine.referee.run import Run
from harness.judge import statistics
from harness.schema.result import Outcome, TokenStatistics


def describe(run: Run) -> Outcome:
    run.check(trials=1)
    outcome, case = run.outcome(), run.cases[0]
    outcome.reference.boundaries = run.family.boundaries(case)
    outcome.reference.statistics = _statistics(run, case.expected, compared=False)
    outcome.statistics = {
        c.solution.name: _statistics(run, c.outputs, compared=True) for c in run.comparisons
    }
    return outcome


def _statistics(run: Run, outputs: Sequence[Tensor], *, compared: bool) -> list[TokenStatistics]:
    """Up to the first output of the wrong shape."""
    described = []
    for layout, output, expected in zip(run.family.layouts, outputs, run.cases[0].expected, strict=False):
        if output.shape != expected.shape or output.is_meta:
            break
        against = expected if compared else None
        described.append(statistics.describe(layout, output, against, per_head=run.job.per_head))
    return described
