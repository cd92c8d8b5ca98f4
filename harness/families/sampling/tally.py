"""Samples so far, held against one rule."""

import math

import torch
from torch import Tensor

from harness.families.sampling.filters import Rule
from harness.schema.result import Finding

SAMPLES_PER_ROW = 500_000  # the official judge's
DISTANCE_LIMIT = 0.2

_DEVIATIONS = math.sqrt(math.log(1e6) / 2)  # Hoeffding's one-in-a-million deviation, for one sample


class Tally:
    def __init__(self, rule: Rule, exempt: Tensor | None = None) -> None:
        """`exempt` marks the rows that need only keep to the allowed tokens."""
        self.rule = rule
        self.stray: Finding | None = None  # the first sample that the rule does not allow
        self.drawn = 0
        self.distances = torch.zeros_like(rule.target[:, 0])  # total variation, of each row
        self._counted = torch.ones_like(self.distances) if exempt is None else (~exempt).double()
        self._counts = torch.zeros_like(rule.target)
        self._least_distance = 0.0

    def add(self, tokens: Tensor) -> None:
        """`tokens` is [rows, samples]."""
        # The tokens that were too frequent so far, tested on new samples, bound the distance from below.
        frequent = self._counts > self.rule.target * self.drawn
        excess = frequent.gather(1, tokens).double().mean(dim=1) - (self.rule.target * frequent).sum(dim=1)
        bound = (excess * self._counted).max().item() - _margin(tokens.shape[1])
        self._least_distance = max(self._least_distance, bound)
        self._counts.scatter_add_(1, tokens, torch.ones_like(tokens, dtype=self._counts.dtype))
        self.drawn += tokens.shape[1]
        self.distances = self.gaps.sum(dim=1) / 2 * self._counted

    @property
    def gaps(self) -> Tensor:
        return (self._counts / self.drawn - self.rule.target).abs()

    @property
    def passes(self) -> bool | None:
        """None while more samples could change it. They only shrink the expected distance."""
        if self.stray:
            return False
        if not self.drawn:
            return None
        worst = self.distances.max().item()
        if self.drawn >= SAMPLES_PER_ROW:
            return worst <= DISTANCE_LIMIT
        if self._least_distance > DISTANCE_LIMIT:
            return False
        return True if worst + _margin(self.drawn) <= DISTANCE_LIMIT else None

    @property
    def needed(self) -> float:
        """About how many samples of each row a right sampler needs to pass."""
        scatter = ((self.rule.target * (1 - self.rule.target)).sqrt().sum(dim=1) * self._counted).max().item()
        room = DISTANCE_LIMIT - _DEVIATIONS / math.sqrt(SAMPLES_PER_ROW)
        return min(((scatter / math.sqrt(2 * math.pi) + _DEVIATIONS) / room) ** 2, SAMPLES_PER_ROW)


def _margin(samples: int) -> float:
    """For this many samples, plus that of the full test."""
    return sum(_DEVIATIONS / math.sqrt(n) for n in (samples, SAMPLES_PER_ROW))
