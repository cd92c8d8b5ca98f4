"""Our comparison of one output: the official tolerances, exact non-finite values, and error by row."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from harness.judge.official import outside_tolerance
from harness.judge.tensors import (
    as_bits,
    as_numbers,
    as_rows,
    blocks,
    dtype_name,
    flat_slices,
    poison_bits,
    same_bits,
)
from harness.schema.result import Finding
from harness.schema.settings import Settings

_PLOTTED_POINTS = 256
_FLOOR = 1e-3
_SEARCHED_ROWS = 1 << 20  # for those that are not zero
_SAMPLED_ROWS = 1 << 13  # of those: enough to find a typical one
_NARROW_ROW = 32  # a row of fewer elements can be near zero by chance, so it is held to a typical one


@dataclass(frozen=True)
class Layout:
    """How an output divides into rows: tokens, or one matrix per sequence and head."""

    name: str
    leading: int
    states: bool = False


@dataclass
class Strict:
    findings: list[Finding] = field(default_factory=list)
    max_row_error: float | None = None
    token_errors: list[tuple[int, float]] = field(default_factory=list)

    def absorb(self, other: "Strict") -> None:
        self.findings += other.findings
        errors = [error for error in (self.max_row_error, other.max_row_error) if error is not None]
        self.max_row_error = max(errors, default=None)
        self.token_errors = self.token_errors or other.token_errors


def check_output(layout: Layout, actual: Tensor, expected: Tensor, settings: Settings) -> Strict:
    if finding := check_form(layout.name, actual, expected):
        return Strict([finding])
    if expected.numel() == 0:
        return Strict()
    if actual is expected or all(same_bits(x, y) for x, y in flat_slices(actual, expected)):
        return Strict(max_row_error=0.0)
    if settings.atol >= 1 and not expected.is_floating_point() and expected.dtype != torch.bool:
        actual = _within(actual, expected, settings.atol)
    pair = _Pair(layout, actual, expected)
    counts = (_count_faults(x, y, settings) for x, y in flat_slices(pair.actual, pair.expected))
    unwritten, nonfinite, mismatched = totals = [sum(kind) for kind in zip(*counts, strict=True)]
    if not expected.is_floating_point() and expected.itemsize == 1 and unwritten < max(mismatched / 8, 2):
        unwritten = 0  # any byte is a likely value
    errors = row_errors(pair.actual, pair.expected, row_floor(pair.expected))
    worst = errors.max().item()

    def report(code: str, kind: int, what: str) -> list[Finding]:
        def mask(x: Tensor, y: Tensor) -> Tensor:
            return _faults(x, y, settings)[kind]

        bad = pair.rows_with(mask)
        summary = f"{totals[kind]} of {expected.numel()} elements {what}"
        return [pair.locate(code, summary, bad, errors.where(bad, -1.0), mask)]

    findings = []
    if unwritten:
        findings = report("unwritten", 0, "were never written")
    elif nonfinite:
        findings = report("non-finite", 1, "differ from the reference by a NaN or an infinity")
    else:
        if 1.0 - mismatched / expected.numel() < settings.matched_ratio:
            limits = f"are outside atol {settings.atol:g} and rtol {settings.rtol:g}"
            findings = report("mismatch", 2, limits if expected.is_floating_point() else "differ")
        if worst > settings.error_limit:
            over = errors > settings.error_limit
            unit = "states" if layout.states else "tokens"
            summary = (
                f"{int(over.sum())} of {len(errors)} {unit} have a relative error above "
                f"{settings.error_limit:g}, up to {worst:.3g}"
            )
            findings.append(
                pair.locate("state-error" if layout.states else "token-error", summary, over, errors)
            )
    plotted = _thin_out(errors) if findings and not layout.states else []
    return Strict(findings or _low_precision(layout.name, actual, expected), worst, plotted)


def _within(actual: Tensor, expected: Tensor, atol: float) -> Tensor:
    """Integers, with those that are near enough made right. A relative tolerance means nothing for them."""
    result = actual.clone(memory_format=torch.contiguous_format)
    for x, y in flat_slices(result, expected):
        as_bits(x).copy_(as_bits(y).where((x.double() - y.double()).abs() <= atol, as_bits(x)))
    return result


def check_form(name: str, actual: Tensor, expected: Tensor) -> Finding | None:
    if actual.shape != expected.shape:
        message = f"shape is {list(actual.shape)}, expected {list(expected.shape)}"
        return Finding(code="shape", message=message, output=name)
    if actual.dtype != expected.dtype:
        message = f"dtype is {dtype_name(actual.dtype)}, expected {dtype_name(expected.dtype)}"
        return Finding(code="dtype", message=message, output=name)
    return None


def reworded(findings: Iterable[Finding], lead: str, code: str | None = None) -> list[Finding]:
    return [f.model_copy(update={"message": lead + f.message, "code": code or f.code}) for f in findings]


def row_floor(rows: Tensor) -> float:
    return 1.0 if rows.shape[1] < _NARROW_ROW else _FLOOR


def row_errors(actual: Tensor, expected: Tensor, floor: float = _FLOOR) -> Tensor:
    """Relative L2 error of each row of [rows, width] tensors; infinite where non-finite values differ.

    An absolute tolerance passes zeros when outputs are small; this does not. A row that should be zero,
    or nearly, is measured against `floor` times a typical row.
    """
    gap, norm = (torch.zeros(len(expected), dtype=torch.float64, device=expected.device) for _ in range(2))
    for rows, columns in blocks(expected):
        parts = _norms(*(as_numbers(t[rows, columns], torch.float64) for t in (actual, expected)))
        for total, part in zip((gap, norm), parts, strict=True):
            total[rows] = torch.stack([total[rows], part]).norm(dim=0) if columns.start else part
    searched = norm[:: len(norm) // _SEARCHED_ROWS | 1]
    positive = searched if len(searched) <= _SAMPLED_ROWS else searched[searched > 0]
    # A GPU is slow to load its sorting kernels, and torch's threads would go on spinning on every core.
    on_host = positive[:: len(positive) // _SAMPLED_ROWS | 1].cpu().numpy()
    ranked = np.sort(on_host[on_host > 0])
    typical = min(float(ranked[(len(ranked) - 1) // 2]), sys.float_info.max) if len(ranked) else 1e-30
    return gap.div_(norm.clamp_(min=typical * floor))


def _norms(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row's difference, and of what is finite in the expected row."""
    gaps = (actual - expected).norm(dim=1)
    if math.isfinite(gaps.sum()):  # and so is every value
        return gaps, expected.norm(dim=1)
    gaps = torch.where(_equal(actual, expected), 0.0, actual - expected).norm(dim=1)
    return gaps.nan_to_num(math.inf, math.inf), expected.nan_to_num(0.0, 0.0, 0.0).norm(dim=1)


def _equal(x: Tensor, y: Tensor) -> Tensor:
    return (x == y) | (x.isnan() & y.isnan())


def _count_faults(actual: Tensor, expected: Tensor, settings: Settings) -> list[int]:
    """One look clears most right outputs: poison is a NaN, and a difference within atol always passes."""
    if expected.is_floating_point() and expected.itemsize > 1:
        largest = (as_numbers(actual) - as_numbers(expected)).abs_().max().item()
        if math.isfinite(largest) and largest <= settings.atol:
            return [0, 0, 0]
    return torch.stack([mask.sum() for mask in _faults(actual, expected, settings)]).tolist()


def _faults(actual: Tensor, expected: Tensor, settings: Settings) -> list[Tensor]:
    """Masks of the elements that are unwritten, wrongly non-finite, and outside the tolerances."""
    bits = as_bits(actual)
    unwritten = (bits == poison_bits(actual.dtype)) & (bits != as_bits(expected))
    if not expected.is_floating_point():
        return [unwritten, torch.zeros_like(unwritten), bits != as_bits(expected)]
    x, y = as_numbers(actual), as_numbers(expected)
    nonfinite = ~(x.isfinite() & y.isfinite()) & ~_equal(x, y)
    outside = outside_tolerance(x, y, settings)[0]
    if x.shape != actual.shape:  # packed float4: two values an element, and every byte is a legal one
        never = torch.zeros_like(unwritten)
        return [never, never, outside.unflatten(-1, (-1, 2)).any(-1)]
    return [unwritten, nonfinite, outside]


class _Pair:
    """An output and its expected value, as [rows, width]."""

    def __init__(self, layout: Layout, actual: Tensor, expected: Tensor) -> None:
        self.layout = layout
        self.shape = expected.shape
        leading = min(layout.leading, expected.ndim)
        self.actual, self.expected = as_rows(actual, leading), as_rows(expected, leading)

    def rows_with(self, mask: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        found = torch.zeros(len(self.expected), dtype=torch.bool, device=self.expected.device)
        for block in blocks(self.expected):
            found[block[0]] |= mask(self.actual[block], self.expected[block]).any(dim=1)
        return found

    def locate(
        self,
        code: str,
        summary: str,
        bad_rows: Tensor,
        ranking: Tensor,
        mask: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Finding:
        """Name the first and the worst row, and the worst element of the worst."""
        first, worst = int(bad_rows.int().argmax()), int(ranking.argmax())
        actual, expected = self.actual[worst], self.expected[worst]
        x, y = as_numbers(actual, torch.float64), as_numbers(expected, torch.float64)
        gaps = torch.where(_equal(x, y), 0.0, (x - y).abs()).nan_to_num(math.inf, math.inf)
        per_element = len(x) // len(actual)
        if mask:
            gaps = gaps.where(mask(actual, expected).repeat_interleave(per_element), -1.0)
        column = int(gaps.argmax())
        flat = worst * len(actual) + column // per_element
        element = [int(index) for index in np.unravel_index(flat, self.shape)]  # torch's imports SymPy
        wanted, got = y[column].item(), x[column].item()
        message = (
            f"{summary}; first at {self._row(first)}, worst at {self._row(worst)}, "
            f"where element {element} should be {wanted:.6g}"
        )
        return Finding(
            code=code,
            message=message if code == "unwritten" else f"{message} but is {got:.6g}",
            output=self.layout.name,
            element=element,
            expected=wanted,
            actual=got,
            token=None if self.layout.states else worst,
            first_token=None if self.layout.states else first,
        )

    def _row(self, row: int) -> str:
        if not self.layout.states:
            return f"token {row}"
        return "sequence {} head {}".format(*divmod(row, self.shape[1]))


def _low_precision(name: str, actual: Tensor, expected: Tensor) -> list[Finding]:
    """A float32 output whose low bits are all zero, unlike the reference's, was narrowed on the way."""
    if actual.dtype != torch.float32:
        return []
    for label, low_bits in (("bfloat16", 0xFFFF), ("float16", 0x1FFF)):
        if any((as_bits(x) & low_bits).any() for (x,) in flat_slices(actual)):
            continue
        if sum(int((as_bits(y) & low_bits).count_nonzero()) for (y,) in flat_slices(expected)) >= 16:
            message = f"every value has only {label}'s precision, though the output is float32"
            return [Finding(code="low-precision", message=message, output=name, severity="warning")]
    return []


def _thin_out(errors: Tensor) -> list[tuple[int, float]]:
    """The worst token of each run of tokens."""
    run = -(-len(errors) // _PLOTTED_POINTS)
    padded = torch.nn.functional.pad(errors, (0, -len(errors) % run), value=-1.0).view(-1, run)
    values, places = padded.max(dim=1)
    return [
        (i * run + place, value)
        for i, (place, value) in enumerate(zip(places.tolist(), values.tolist(), strict=True))
    ]
