"""Looks at the outputs of every timed call, and keeps those that the referee should judge."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from harness.engine.candidate.trial import Trial
from harness.judge.tensors import as_bits, as_numbers, as_rows, flat_slices, poison, same_bits

_FEWEST_SLOTS = 4  # with fewer, the copies cost more than they save


class TimedOutputs:
    """A call that repeats the judged outputs bit for bit needs no second judging.

    Of the others, the one that strays furthest is kept; so is call number `sample`, whatever it holds.
    On a GPU, a comparison's launches and its wait outlast most kernels. So up to `room_bytes` of outputs
    are copied aside, and compared together.
    """

    def __init__(self, trial: Trial, sample: int | None, calls: int = 0, room_bytes: int = 0) -> None:
        self._trial = trial
        self._sample = sample
        self._furthest = -1.0
        self._settled = self._waiting = 0  # calls
        self.differing = 0
        self.kept: dict[str, tuple[int, list[Tensor]]] = {}
        slots = min(calls, room_bytes // max(sum(x.nbytes for x in trial.judged), 1))
        roomy = slots >= _FEWEST_SLOTS and not any(x.is_meta for x in trial.judged)
        self._shelves = [as_bits(x).new_empty(slots, *x.shape) for x in trial.judged] if roomy else []
        self._slots = list(zip(*self._shelves, strict=True))
        self._forms = _forms(trial.judged)

    def look(self) -> None:
        outputs, judged = self._trial.outputs(), self._trial.judged
        if not self._slots or _forms(outputs) != self._forms:
            self._compare_waiting()
            self._settle(outputs, len(outputs) == len(judged) and all(map(same_bits, outputs, judged)))
            return
        for slot, output in zip(self._slots[self._waiting], outputs, strict=True):
            slot.copy_(as_bits(output))
        self._waiting += 1
        if self._waiting == len(self._slots):
            self._compare_waiting()

    def finish(self) -> None:
        """After the last call. Right answers must not be left where a later output may be allocated."""
        self._compare_waiting()
        for shelf, output in zip(self._shelves, self._trial.judged, strict=False):
            poison(shelf.view(output.dtype))

    def _compare_waiting(self) -> None:
        count, self._waiting, judged = self._waiting, 0, self._trial.judged
        if not count:
            return
        unequal = [as_rows(x[:count] != as_bits(y), 1) for x, y in zip(self._shelves, judged, strict=True)]
        differs = torch.stack([rows.any(dim=1) for rows in unequal]).any(dim=0).tolist()
        for slot, differ in zip(self._slots, differs, strict=False):
            outputs = [x.view(y.dtype) for x, y in zip(slot, judged, strict=True)] if differ else judged
            self._settle(outputs, repeats=not differ)

    def _settle(self, outputs: list[Tensor], repeats: bool) -> None:
        judged = self._trial.judged
        self._settled += 1
        call = self._settled
        if self._sample is not None and call in (1, self._sample):  # a CPU may stop before `sample`
            self.kept["sample"] = (call, judged if repeats else [x.clone() for x in outputs])
        if repeats:
            return
        self.differing += 1
        distance = max(map(_distance, outputs, judged)) if len(outputs) == len(judged) else math.inf
        if distance > self._furthest:
            self._furthest = distance
            self.kept["furthest"] = (call, [x.clone() for x in outputs])


def _forms(tensors: Sequence[Tensor]) -> list[object]:
    return [(x.shape, x.dtype, x.is_meta) for x in tensors]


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
