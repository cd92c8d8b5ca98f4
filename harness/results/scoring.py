"""The contest's formulas, and the one rule for which results count."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal, Protocol

from harness.schema.contest import TRACKS


class Judged(Protocol):
    @property
    def verdict(self) -> str: ...

    @property
    def official(self) -> str | None: ...


def standing(result: Judged) -> Literal["passed", "failed", "refused", "unjudged"]:
    """`refused` is right by our judge and wrong by the official one. Where that has no say, ours decides.

    What the official judge says of a workload that is invalid is not held against a solution.
    """
    if result.verdict != "pass":
        return "failed" if result.verdict == "fail" else "unjudged"
    return "passed" if result.official in ("PASSED", None) else "refused"


def scores_zero(result: Judged) -> bool:
    return standing(result) in ("failed", "refused")


def kernel_score(speedups: Sequence[float]) -> float:
    """The arithmetic mean of baseline time over our time."""
    return fmean(speedups) if speedups else 0.0


def track_score(track: str, kernel_scores: Mapping[str, float]) -> float:
    """A kernel that was not entered counts as 0."""
    return fmean(kernel_scores.get(name, 0.0) for name in TRACKS[track])
