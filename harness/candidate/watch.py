"""Looks at the outputs of every timed call, and keeps those that the referee should judge."""

import math

import torch
from torch import Tensor

from harness.candidate.trial import Trial
from harness.judge.tensors import as_numbers, flat_slices, same_bits


class Watch:
    """A call that repeats the judged outputs bit for bit needs no second judging.

    Of the others, the one that strays furthest is kept; so is call number `sample`, whatever it holds.
    """

    def __init__(self, trial: Trial, sample: int | None) -> None:
        self._trial = trial
        self._sample = sample
        self._furthest = -1.0
        self.calls = 0
        self.differing = 0
        self.kept: dict[str, tuple[int, list[Tensor]]] = {}

    def look(self) -> None:
        outputs, judged = self._trial.outputs(), self._trial.judged
        self.calls += 1
        repeats = len(outputs) == len(judged) and all(map(same_bits, outputs, judged))
        if self._sample is not None and self.calls in (1, self._sample):  # a CPU may stop before `sample`
            self.kept["sample"] = (self.calls, judged if repeats else [x.clone() for x in outputs])
        if repeats:
            return
        self.differing += 1
        distance = max(map(_distance, outputs, judged)) if len(outputs) == len(judged) else math.inf
        if distance > self._furthest:
            self._furthest = distance
            self.kept["furthest"] = (self.calls, [x.clone() for x in outputs])


def _distance(actual: Tensor, judged: Tensor) -> float:
    """The largest difference, as a share of the largest value."""
    if actual.shape != judged.shape or actual.dtype != judged.dtype or actual.is_meta:
        return math.inf
    gap, scale = 0.0, 1e-30
    if actual.numel():
        for x, y in flat_slices(actual, judged):
            x, y = as_numbers(x), as_numbers(y)
            gaps = torch.where(x == y, 0.0, (x - y).abs()).nan_to_num(math.inf, math.inf)
            gap = max(gap, gaps.max().item())
            scale = max(scale, y.abs().nan_to_num(0.0, 0.0).max().item())
    return gap / scale
