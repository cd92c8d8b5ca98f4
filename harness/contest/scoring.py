"""The contest's formulas."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from harness.contest.rules import TRACKS


def kernel_score(speedups: Sequence[float | None]) -> float:
    """The arithmetic mean of baseline time over our time. One failed workload (None) makes it 0."""
    passed = [speedup for speedup in speedups if speedup is not None]
    return fmean(passed) if passed and len(passed) == len(speedups) else 0.0


def track_score(track: str, kernel_scores: Mapping[str, float]) -> float:
    """A kernel that was not entered counts as 0."""
    return fmean(kernel_scores.get(name, 0.0) for name in TRACKS[track])
