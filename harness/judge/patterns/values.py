"""The right values, but changed in one way or in the wrong places."""

import math
from itertools import combinations, permutations

import numpy as np
import torch

from harness.judge.patterns.difference import Difference
from harness.schema.diagnosis import Pattern

_FEWEST_VALUES = 4
_MOST_SLICES = 4096
_MOST_AXES = 5
_COMPARED_ELEMENTS = 512  # of a slice, to find its place; the whole order is then checked
_FACTORS = {
    "a sign": -1.0,
    "ln 2, so check the base of exp and log": math.log(2),
    "log2 e, so check the base of exp and log": 1 / math.log(2),
}


def constant(d: Difference) -> tuple[Pattern, float] | None:
    """A factor or an offset, and its value. Values that hardly vary fit both, so one must fit far better."""
    finite = d.y.isfinite()
    if d.ranked or int(finite.sum()) < _FEWEST_VALUES or not d.is_computed:
        return None
    x, y, weights = d.x[finite], d.y[finite], d.scale[finite] ** -2
    factor = ((weights * x * y).sum() / (weights * y * y).sum()).nan_to_num(0.0, 0.0, 0.0).item()
    offset = ((weights * (x - y)).sum() / weights.sum()).item()
    unscaled, unshifted, whole = (
        (weights * (x - fit).square()).mean().sqrt().item() for fit in (factor * y, y + offset, y)
    )
    if unscaled < min(unshifted / 3, whole / 3) and factor and d.passes(d.x / factor):
        message = f"every value is {factor:.4g} times the right one{_familiar(d, factor)}"
        return d.pattern("scaled", message), factor
    # A large offset costs the values digits of their own, so the error left is held against it.
    close = d.passes(d.x - offset) or unshifted < whole / 100
    if unshifted < min(unscaled / 3, whole / 3) and close:
        return d.pattern("offset", f"every value is the right one {offset:+.4g}"), offset
    return None


def permuted(d: Difference) -> Pattern | None:
    if d.ranked or not d.is_computed:
        return None
    message = _transposed(d) or next(filter(None, (_reordered(d, axis) for axis in range(d.y.ndim))), None)
    return d.pattern("permuted", message) if message else None


def _familiar(d: Difference, factor: float) -> str:
    known = dict(_FACTORS)
    for axis, size in zip(d.axes, d.y.shape, strict=True):
        if size > 2 and axis not in d.varying:
            for name, value in ((axis, size), (f"sqrt({axis})", size**0.5)):
                known |= {name: value, f"1 / {name}": 1 / value}
    match = next((name for name, value in known.items() if abs(factor / value - 1) < 0.003), None)
    return f", which is {match}" if match else ""


def _transposed(d: Difference) -> str | None:
    """Memory holds the axes in another order, or two of them were stored with each other's strides."""
    long = [axis for axis, size in enumerate(d.y.shape) if size > 1]
    if not 2 <= len(long) <= _MOST_AXES:
        return None
    x, y, names = d.x.squeeze(), d.y.squeeze(), [d.axes[axis] for axis in long]
    sample = np.linspace(0, x.numel() - 1, _COMPARED_ELEMENTS).astype(np.int64)
    at = tuple(torch.tensor(index, device=x.device) for index in np.unravel_index(sample, y.shape))

    def holds(stored: torch.Tensor) -> bool:
        gap, size = ((v.nan_to_num(0.0, 0.0, 0.0)).norm() for v in (stored[at] - y[at], y[at]))
        return bool(gap <= size / 4) and d.passes(stored.reshape(d.y.shape))

    for a, b in combinations(range(len(long)), 2):
        if y.shape[a] == y.shape[b] and holds(x.transpose(a, b)):
            return f"axes {long[a]} ({names[a]}) and {long[b]} ({names[b]}) are transposed"
    for order in list(permutations(range(len(long))))[1:]:
        back = [order.index(axis) for axis in range(len(long))]
        if holds(x.reshape([y.shape[axis] for axis in order]).permute(back)):
            listed = ", ".join(names[axis] for axis in order)
            return f"the values are right, but stored as [{listed}], not [{', '.join(names)}]"
    return None


def _reordered(d: Difference, axis: int) -> str | None:
    """Each slice along the axis is right, and some stand in one another's places."""
    size = d.y.shape[axis]
    if not 2 <= size <= _MOST_SLICES:
        return None
    x, y = (t.nan_to_num(0.0, 0.0, 0.0).movedim(axis, 0).reshape(size, -1) for t in (d.x, d.y))
    columns = torch.linspace(
        0, x.shape[1] - 1, min(x.shape[1], _COMPARED_ELEMENTS), dtype=torch.float64
    ).long()
    distances = torch.cdist(x[:, columns], y[:, columns])
    own = torch.arange(size, device=x.device)
    nearest, source = distances.min(dim=1)
    source = source.where(nearest < distances.diagonal() / 2, own)  # equal slices stay where they are
    moved = (source != own).nonzero().flatten().tolist()
    if not moved or len(source.unique()) < size or not d.passes(d.x.index_select(axis, source.argsort())):
        return None
    examples = ", ".join(f"{place} holds {int(source[place])}" for place in moved[:4])
    more = f", and {len(moved) - 4} more" if len(moved) > 4 else ""
    return f"the values are right, but in the wrong order along {d.axes[axis]}: {examples}{more}"
