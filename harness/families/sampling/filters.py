"""Which tokens a sampler may draw and how often: by the definitions, and by the official judge.

`filters` holds `top_k`, `top_p` or both, as [rows, 1].
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_TOP_P_SLACK = 0.05


class Rule(NamedTuple):
    allowed: Tensor  # [rows, vocabulary]
    target: Tensor  # the same, each token's probability


def official_rule(probs: Tensor, filters: Mapping[str, Tensor]) -> Rule:
    """Both filters see the unfiltered row, and a `top_p` of 0 or less filters nothing."""
    allowed = _top_k(probs, filters)
    if (p := filters.get("top_p")) is not None:
        ordered, order = probs.sort(dim=1, descending=True)
        nucleus = ordered.cumsum(dim=1) <= (p.double() + _TOP_P_SLACK).to(ordered.dtype)
        nucleus[:, 0] = True
        allowed &= torch.zeros_like(allowed).scatter(1, order, nucleus) | (p <= 0) | (p >= 1)
    return Rule(allowed, _shares(probs, allowed))


def defined_rule(probs: Tensor, filters: Mapping[str, Tensor]) -> Rule:
    """Top-p sees what top-k leaves and keeps the token that crosses it, so at 0 or less it is greedy."""
    allowed = kept = _top_k(probs, filters)
    if (p := filters.get("top_p")) is not None:
        ordered, order = _shares(probs, kept).sort(dim=1, descending=True)
        before = ordered.cumsum(dim=1) - ordered

        def within(mass: Tensor) -> Tensor:
            """With all that tie with the last."""
            last = ((before <= mass).sum(dim=1, keepdim=True) - 1).clamp(min=0)
            return probs >= probs.gather(1, order.gather(1, last))

        allowed, kept = kept & within(p + _TOP_P_SLACK * (p > 0)), kept & within(p)
    return Rule(allowed, _shares(probs, kept))


def _top_k(probs: Tensor, filters: Mapping[str, Tensor]) -> Tensor:
    if (k := filters.get("top_k")) is None:
        return torch.ones_like(probs, dtype=torch.bool)
    pivot = probs.sort(dim=1, descending=True).values.gather(1, (k.long() - 1).clamp(0, probs.shape[1] - 1))
    return (probs >= pivot) | (k <= 0)


def _shares(probs: Tensor, kept: Tensor) -> Tensor:
    weights = probs.double() * kept
    return weights / weights.sum(dim=1, keepdim=True)
