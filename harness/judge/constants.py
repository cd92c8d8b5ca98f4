"""Answers that need no computing, and would pass. A sample rules most out without a look at the whole."""

import torch
from torch import Tensor

from harness.judge.official import measure_errors
from harness.judge.tensors import as_bits, as_numbers
from harness.schema.settings import Settings

_SAMPLE = 1024
_SAMPLING_ERROR = 0.1  # of a matched ratio; over six standard deviations


def passing_constant(expected: Tensor, settings: Settings) -> float | None:
    """A value that the official judge would accept in every element."""
    if not expected.numel():
        return None
    sample = _sample(expected)
    numbers = as_numbers(sample)
    for value in (0.0, *((numbers.median().item(),) if expected.numel() > 1 else ())):
        if value and numbers.shape != sample.shape:  # packed float4
            continue
        filler = torch.tensor([value]).to(sample.dtype) if value else torch.zeros_like(as_bits(sample[:1]))
        filler = filler.view(sample.dtype)
        if _may_pass(filler.expand(len(sample)), sample, settings) and _passes(
            filler.to(expected.device).expand(expected.numel()), expected, settings
        ):
            return value
    return None


def interchangeable(first: Tensor, second: Tensor, settings: Settings) -> bool:
    """Whether the official judge would accept one trial's output for another's."""
    if first.shape != second.shape or not first.numel():
        return False
    return _may_pass(_sample(first), _sample(second), settings) and _passes(first, second, settings)


def _sample(tensor: Tensor) -> Tensor:
    return as_bits(tensor).reshape(-1)[:: tensor.numel() // _SAMPLE | 1].cpu().view(tensor.dtype)


def _may_pass(actual: Tensor, expected: Tensor, settings: Settings) -> bool:
    slack = _SAMPLING_ERROR if settings.matched_ratio < 1 else 0
    return measure_errors(actual, expected, settings).matched_ratio >= settings.matched_ratio - slack


def _passes(actual: Tensor, expected: Tensor, settings: Settings) -> bool:
    errors = measure_errors(actual, expected, settings)
    return errors.matched_ratio >= settings.matched_ratio and errors.max_absolute < float("inf")
