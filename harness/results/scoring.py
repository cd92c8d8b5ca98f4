"""The contest's formulas, and what a result means for a score."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from harness.results.store.records import StoredResult
from harness.schema.contest import TRACKS
from harness.schema.result import Result


def standing(result: Result | StoredResult) -> Literal["passed", "failed", "refused", "unjudged"]:
    """`refused` is right by our judge and wrong by the official one. Where that has no say, ours decides.

    What the official judge says of a workload that is invalid is not held against a solution.
    """
    if result.verdict != "pass":
        return "failed" if result.verdict == "fail" else "unjudged"
    return "passed" if result.official in ("PASSED", None) else "refused"


def scores_zero(result: Result | StoredResult) -> bool:
    return standing(result) in ("failed", "refused")


def kernel_score(speedups: Sequence[float]) -> float:
    """The arithmetic mean of baseline time over our time."""
    return fmean(speedups) if speedups else 0.0


def track_score(track: str, kernel_scores: Mapping[str, float]) -> float:
    """A kernel that was not entered counts as 0."""
    return fmean(kernel_scores.get(name, 0.0) for name in TRACKS[track])
