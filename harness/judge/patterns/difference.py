"""One output beside the reference's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from harness.judge.strict import Layout, check_output, row_floor
from harness.judge.tensors import as_bits, as_numbers, as_rows, poison_bits
from harness.schema.diagnosis import ErrorMap, Pattern, PatternCode
from harness.schema.result import errors_in
from harness.schema.settings import Settings

_MAP_CELLS = (128, 256)
_HUGE = 1e6  # stands for the error of a NaN, so that errors can be averaged


@dataclass(frozen=True)
class Difference:
    layout: Layout
    actual: Tensor
    expected: Tensor  # of the same shape and dtype
    settings: Settings
    axes: Sequence[str]
    varying: Sequence[str] = ()  # the axes that a workload sets
    boundaries: Sequence[int] = ()  # where sequences start along the first axis
    ranked: bool = False  # each row is a sorted set, so a place within a row means nothing

    @cached_property
    def x(self) -> Tensor:
        return torch.atleast_1d(as_numbers(self.actual, torch.float64))

    @cached_property
    def y(self) -> Tensor:
        return torch.atleast_1d(as_numbers(self.expected, torch.float64))

    @cached_property
    def scale(self) -> Tensor:
        """For each element, the root mean square of its row, with the judge's floor."""
        rows = as_rows(self.y.nan_to_num(0.0, 0.0, 0.0), min(self.layout.leading, self.y.ndim))
        sizes = rows.square().mean(1).sqrt()
        typical = sizes[sizes > 0].median().nan_to_num(1e-30).item()
        return sizes.clamp(min=typical * row_floor(rows))[:, None].expand_as(rows).reshape(self.y.shape)

    @cached_property
    def errors(self) -> Tensor:
        """Signed and finite, in units of `scale`."""
        equal = (self.x == self.y) | (self.x.isnan() & self.y.isnan())
        errors = torch.where(equal, 0.0, (self.x - self.y) / self.scale)
        if not self.expected.is_floating_point():
            errors = errors.sign()  # an integer is right or wrong
        return errors.nan_to_num(_HUGE).clamp(-_HUGE, _HUGE)

    @cached_property
    def size(self) -> float:
        return self.errors.square().mean().sqrt().item()

    @cached_property
    def off(self) -> Tensor:
        """Elements that are further off than rounding the output would put them."""
        return self.errors.abs() > self.settings.error_limit / 2

    @cached_property
    def is_computed(self) -> bool:
        """Whether it is finite where it should be, and not one value throughout."""
        finite = self.y.isfinite()
        return bool(self.x[finite].isfinite().all()) and bool((self.x != self.x.flatten()[0]).any())

    def profile(self, axis: int) -> Tensor:
        """The error of each slice along the axis."""
        return self.errors.movedim(axis, 0).reshape(self.y.shape[axis], -1).square().mean(1).sqrt()

    def passes(self, values: Tensor) -> bool:
        """Whether the judge would accept these in place of the actual ones."""
        if not self.expected.is_floating_point():
            return torch.equal(values.round(), self.y)
        return not errors_in(check_output(self.layout, values, self.y, self.settings).findings)

    def explained_by(self, other: Tensor) -> bool:
        """Whether the solution computes `other`: to within rounding, and far closer than it is to right."""
        if (other.shape, other.dtype) != (self.expected.shape, self.expected.dtype):
            return False
        left = replace(self, expected=other).size
        return left < self.settings.error_limit / 2 and left < self.size / 5

    def contents(self, region: Tensor) -> str:
        """What stands in the region, if one thing does."""
        values = self.x[region]
        if self.actual.shape == self.x.shape and not self.ranked:
            unwritten = as_bits(self.actual)[region] == poison_bits(self.actual.dtype)
            if unwritten.all():
                return "never written"
        if not values.isfinite().any():
            return "not finite"
        return "" if values.any() else "zero"

    def pattern(self, code: PatternCode, message: str, unless_at: tuple[str, int] | None = None) -> Pattern:
        return Pattern(code=code, message=message, output=self.layout.name, unless_at=unless_at)

    def error_map(self) -> ErrorMap:
        """Over the two axes along which the error varies most, the longer one across."""
        squares = self.errors.square()
        names = list(self.axes)

        def variation(axis: int) -> tuple[bool, float]:
            levels = self.profile(axis).clamp(self.settings.error_limit / 4, 1).log()
            return len(levels) > 1, round(levels.std(correction=0).item(), 1)

        if squares.ndim == 1:
            down, across, squares, names = 0, 1, squares[None], ["", *names]
        else:
            chosen = sorted(range(squares.ndim), key=variation, reverse=True)[:2]
            down, across = sorted(chosen, key=lambda axis: (squares.shape[axis], axis))
        sizes = squares.shape[down], squares.shape[across]
        plane = squares.movedim((down, across), (0, 1)).reshape(*sizes, -1).mean(2)
        cells = min(sizes[0], _MAP_CELLS[0]), min(sizes[1], _MAP_CELLS[1])
        errors = torch.nn.functional.adaptive_max_pool2d(plane[None], cells)[0].sqrt()
        contents = self.contents(self.off) if self.off.any() else ""
        note = f"{int(self.off.sum())} of {math.prod(self.y.shape)} elements are off"
        return ErrorMap(
            output=self.layout.name,
            axes=(names[down], names[across]),
            sizes=sizes,
            errors=errors.tolist(),
            note=note + (f", and all of those are {contents}" if contents else ""),
        )
