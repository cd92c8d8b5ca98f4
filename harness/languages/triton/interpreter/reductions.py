"""Reductions and scans: right for narrow floats, and a block at a time for any combining function."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle

from harness.languages.triton.interpreter.floats import decode, encode
from harness.languages.triton.interpreter.syntax import BranchOnBlock

Arrays = list[np.ndarray]


def install() -> None:
    ReduceOps.apply_impl = _reduce
    ScanOps.apply_impl = _scan


def as_tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    """Wrap stored values. The interpreter holds a scalar as an array of one."""
    kind = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), dtype), kind)


def _reduce(op: ReduceOps, tensors: tuple[tl.tensor, ...]) -> list[tl.tensor]:
    dtypes = [tensor.dtype for tensor in tensors]
    shape = tensors[0].handle.data.shape
    rows = [
        t.handle.data.ravel() if op.axis is None else np.moveaxis(t.handle.data, op.axis, 0) for t in tensors
    ]
    known = {
        tl.standard._sum_combine: np.add,
        tl.standard._elementwise_max: np.fmax,
        tl.standard._elementwise_min: np.fmin,
    }.get(op.combine_fn)
    if known:
        rows = [encode(known.reduce(decode(rows[0], dtypes[0]), axis=0, keepdims=True), dtypes[0])]
    while len(rows[0]) > 1:  # a block's sides are powers of two
        rows = _combine(op.combine_fn, [row[0::2] for row in rows], [row[1::2] for row in rows], dtypes)
    reduced = range(len(shape)) if op.axis is None else [op.axis % len(shape)]
    final = [
        1 if axis in reduced else n for axis, n in enumerate(shape) if op.keep_dims or axis not in reduced
    ]
    return [as_tensor(row.reshape(final), dtype) for row, dtype in zip(rows, dtypes, strict=True)]


def _scan(op: ScanOps, tensors: tuple[tl.tensor, ...]) -> list[tl.tensor]:
    dtypes = [tensor.dtype for tensor in tensors]
    direction = -1 if op.reverse else 1
    rows = [np.moveaxis(tensor.handle.data, op.axis, 0)[::direction] for tensor in tensors]
    known = {tl.standard._sum_combine: np.add, tl.standard._prod_combine: np.multiply}.get(op.combine_fn)
    if known:
        rows = [encode(known.accumulate(decode(rows[0], dtypes[0]), axis=0), dtypes[0])]
    else:
        span = 1  # each element holds the combination of the last `span` inputs
        while span < len(rows[0]):
            tails = _combine(op.combine_fn, [r[:-span] for r in rows], [r[span:] for r in rows], dtypes)
            rows = [np.concatenate([row[:span], tail]) for row, tail in zip(rows, tails, strict=True)]
            span *= 2
    return [
        as_tensor(np.moveaxis(row[::direction], 0, op.axis), dtype)
        for row, dtype in zip(rows, dtypes, strict=True)
    ]


def _combine(function: Any, left: Arrays, right: Arrays, dtypes: list[tl.dtype]) -> Arrays:
    """Apply a function written for scalars to whole arrays, or one element at a time if it branches."""
    shape, count = left[0].shape, left[0].size
    padded = 1 << (count - 1).bit_length()
    operands = [np.resize(array, padded) for array in left + right]

    def call(arrays: Arrays) -> Arrays:
        results = function(*map(as_tensor, arrays, dtypes * 2))
        results = results if isinstance(results, tuple | tl.tuple) else [results]
        return [
            np.broadcast_to(tl.cast(tl.core.to_tensor(result), dtype).handle.data, arrays[0].size)
            for result, dtype in zip(results, dtypes, strict=True)
        ]

    try:
        combined = call(operands)
    except BranchOnBlock:
        singles = [call([operand[i, ...] for operand in operands]) for i in range(count)]
        combined = [np.concatenate(column) for column in zip(*singles, strict=True)]
    return [array[:count].reshape(shape) for array in combined]
