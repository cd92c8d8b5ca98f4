"""The official comparison, quirks included."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.judge.tensors import all_finite, as_numbers, flat_slices
from harness.schema.result import Status
from harness.schema.settings import Settings


@dataclass(frozen=True)
class Errors:
    max_absolute: float
    max_relative: float
    matched_ratio: float


@dataclass
class Official:
    """What the contest would record. A status of None means that we cannot tell."""

    status: Status | None = "PASSED"
    max_absolute: float | None = 0.0
    max_relative: float | None = 0.0
    extra: dict[str, Any] = field(default_factory=dict)
    final: bool = False  # the official judge stops here, and looks at no later output or trial

    def absorb(self, later: "Official") -> None:
        """Take in the next output or trial."""
        if self.final:
            return
        if later.final:
            vars(self).update(vars(later))
            return
        self.status = later.status if self.status == "PASSED" else self.status
        self.max_absolute = max(self.max_absolute or 0.0, later.max_absolute or 0.0)  # ignores a later NaN
        self.max_relative = max(self.max_relative or 0.0, later.max_relative or 0.0)
        for name, value in later.extra.items():
            self.extra[name] = min(value, self.extra.get(name, value)) if name == "matched_ratio" else value


def rejected(status: Status | None, error: float | None = None) -> Official:
    return Official(status, error, error, final=True)


def outside_tolerance(actual: Tensor, expected: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """(bad, absolute error, relative error) of float32 tensors. Bad takes both errors above their limits.

    Under a workload's own tolerance, it takes an absolute error above the two limits' sum.
    """
    absolute = (actual - expected).abs()
    relative = absolute / (expected.abs() + 1e-8)
    if settings.sol_tolerance:
        return absolute > settings.atol + settings.rtol * expected.abs(), absolute, relative
    return (absolute > settings.atol) & (relative > settings.rtol), absolute, relative


def measure_errors(actual: Tensor, expected: Tensor, settings: Settings) -> Errors:
    if expected.numel() == 0:
        return Errors(0.0, 0.0, 1.0)
    # Plain numbers, since small tensors kept between large ones would fragment the heap.
    parts, count = [], 0
    for x, y in flat_slices(actual, expected):
        bad, absolute, relative = outside_tolerance(as_numbers(x), as_numbers(y), settings)
        figures = [absolute.max().double(), relative.max().double(), bad.sum().double()]
        parts.append(torch.stack(figures).tolist())
        count += bad.numel()
    table = torch.tensor(parts, dtype=torch.float64)
    return Errors(table[:, 0].max().item(), table[:, 1].max().item(), 1.0 - table[:, 2].sum().item() / count)


def check_form(actual: Tensor, expected: Tensor) -> Official | None:
    if actual.shape != expected.shape:
        return rejected("INCORRECT_SHAPE")
    return rejected("INCORRECT_DTYPE") if actual.dtype != expected.dtype else None


def from_errors(errors: Errors, settings: Settings, *, with_ratio: bool = False) -> Official:
    status: Status = "INCORRECT_NUMERICAL" if errors.matched_ratio < settings.matched_ratio else "PASSED"
    extra = {"matched_ratio": errors.matched_ratio} if with_ratio else {}
    return Official(status, errors.max_absolute, errors.max_relative, extra)


def judge_outputs(
    outputs: Sequence[Tensor], expected: Sequence[Tensor], settings: Settings, *, with_ratio: bool = False
) -> Official:
    """One trial. A non-finite output is rejected even where the reference has the same value."""
    official = Official()
    for actual, wanted in zip(outputs, expected, strict=False):
        official.absorb(check_form(actual, wanted) or _judge_values(actual, wanted, settings, with_ratio))
    return official


def _judge_values(actual: Tensor, expected: Tensor, settings: Settings, with_ratio: bool) -> Official:
    errors = measure_errors(actual, expected, settings)
    if math.isfinite(errors.max_absolute) or all_finite(actual):
        return from_errors(errors, settings, with_ratio=with_ratio)
    values = as_numbers(actual) if actual.itemsize == 1 else actual
    return rejected("INCORRECT_NUMERICAL", math.inf if values.isinf().any() else math.nan)
