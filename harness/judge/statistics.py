"""Per-token statistics of an output."""

import numpy
import torch
from torch import Tensor

from harness.judge.strict import Layout, row_errors
from harness.judge.tensors import as_numbers, as_rows, row_slices
from harness.schema.result import TokenStatistics

_PROJECTIONS = 8
_PERIOD = 8191  # a prime, so that the weights line up with no axis


def describe(layout: Layout, output: Tensor, expected: Tensor | None, *, per_head: bool) -> TokenStatistics:
    """In float64, since a diverging output's squares overflow float32. The deviation is the population's."""
    leading = min(layout.leading, output.ndim)
    split = per_head and output.ndim > leading + 1
    rows = as_rows(output, leading + split)
    columns: list[list[float]] = [[], [], [], []]
    sketch = torch.zeros(_PROJECTIONS, dtype=torch.float64)
    for part in row_slices(rows) if rows.numel() else ():
        x = as_numbers(rows[part], torch.float64)
        figures = (x.std(dim=1, correction=0), x.mean(dim=1), x.abs().amax(dim=1), (~x.isfinite()).sum(dim=1))
        for column, values in zip(columns, figures, strict=True):
            column += values.tolist()
        sketch += _project(x, seed=part.start)
    compared = expected is not None and rows.numel()
    return TokenStatistics(
        output=layout.name,
        heads=output.shape[leading] if split else 1,
        std=columns[0],
        mean=columns[1],
        max_abs=columns[2],
        nonfinite=[int(count) for count in columns[3]],
        error=row_errors(rows, expected.reshape(rows.shape)).tolist()
        if compared and expected is not None
        else None,
        sketch=sketch.tolist(),
    )


def _project(values: Tensor, seed: int) -> Tensor:
    """Random projections, each about as large as the values' norm. NumPy draws the same on every machine."""
    flat = values.nan_to_num(0.0, 0.0, 0.0).flatten()
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % _PERIOD)).view(-1, _PERIOD)
    random = numpy.random.RandomState(seed)
    within, across = (
        torch.from_numpy(random.choice([-1.0, 1.0], (count, _PROJECTIONS))).to(values.device)
        for count in (_PERIOD, len(blocks))
    )
    return ((blocks @ within) * across).sum(dim=0).cpu()
