"""Tensors as bytes: names of dtypes, bitwise comparison, and the poison that marks unwritten memory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy
import torch
from torch import Tensor

from harness.schema.result import Returned

Value = Tensor | int | float | bool | None
Inputs = dict[str, Value]

SLICE_ELEMENTS = 1 << 25  # comparisons widen this many at a time, so that a 4 GB output fits a small card
_HOST_SLICE_ELEMENTS = 1 << 19  # a CPU pays nothing for a launch, and gains from its cache

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMBERS = {bool: "bool", int: "int64", float: "float32"}
_FLOAT4 = {"float4_e2m1": "float4_e2m1fn_x2"}
_FLOAT4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, _FLOAT4.get(name, name))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_host_value(value: object) -> bool:
    """Whether it is a number or an array, which the official judge makes a tensor of the declared dtype."""
    return isinstance(value, int | float | numpy.number | numpy.bool_) or type(value) is numpy.ndarray


def form_of(value: object) -> Returned:
    if type(value) in _NUMBERS:
        return Returned(dtype=_NUMBERS[type(value)], shape=None)
    if not isinstance(value, Tensor) and not is_host_value(value):
        return Returned(dtype="None" if value is None else f"a {type(value).__name__}", shape=None)
    tensor = torch.as_tensor(value)
    return Returned(dtype=dtype_name(tensor.dtype).removesuffix("fn_x2"), shape=list(tensor.shape))


def copied(inputs: Inputs) -> Inputs:
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}


def tiled(inputs: Inputs, times: int) -> Inputs:
    """The batch repeated along the first axis."""
    return {
        name: torch.cat([x] * times) if isinstance(x, Tensor) and x.ndim else x for name, x in inputs.items()
    }


def as_bytes(tensor: Tensor) -> Tensor:
    """Flat; a view if the tensor is contiguous."""
    if tensor.numel() == 0:
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def as_bits(tensor: Tensor) -> Tensor:
    """A view as integers of the same width."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def as_numbers(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A cast that also takes packed float4, whose two values per element widen the last axis."""
    if dtype_name(tensor.dtype) != _FLOAT4["float4_e2m1"]:
        return tensor.to(dtype)
    table = torch.tensor([*_FLOAT4_VALUES, *(-x for x in _FLOAT4_VALUES)], dtype=dtype, device=tensor.device)
    codes = tensor.view(torch.uint8).long()
    return table[torch.stack([codes & 15, codes >> 4], dim=-1)].flatten(max(tensor.ndim - 1, 0))


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype or first.is_meta or second.is_meta:
        return False
    if first.itemsize not in _INTEGERS:
        return torch.equal(as_bytes(first), as_bytes(second))
    return torch.equal(as_bits(first), as_bits(second))


def poison_bits(dtype: torch.dtype) -> int:
    """For floats a NaN that no arithmetic produces; for integers an unlikely value (-1 is common padding)."""
    if dtype.is_floating_point:
        return {1: -1, 2: -0x1B, 4: -0x1A5A5B, 8: -0x25A5A5A5A5A5B}[dtype.itemsize]
    return int.from_bytes(b"\xa5" * dtype.itemsize, signed=True)


def poison(tensor: Tensor) -> Tensor:
    as_bits(tensor).fill_(poison_bits(tensor.dtype))
    return tensor


def poisoned_maker(shape: Sequence[int], dtype: torch.dtype, device: str) -> Callable[[], Tensor]:
    """Each call allocates as a new tensor of that form would, and poisons the memory."""
    bits = _INTEGERS[dtype.itemsize]
    return functools.partial(torch.full, shape, poison_bits(dtype), dtype=bits, device=torch.device(device))


def as_rows(tensor: Tensor, leading: int) -> Tensor:
    """[rows, width], where the first `leading` axes make the rows."""
    return tensor.reshape(math.prod(tensor.shape[:leading]), math.prod(tensor.shape[leading:]))


def row_slices(rows: Tensor) -> Iterator[slice]:
    step = max(1, _slice_elements(rows) // max(1, rows.shape[1]))
    return (slice(start, start + step) for start in range(0, len(rows), step))


def blocks(rows: Tensor) -> Iterator[tuple[slice, slice]]:
    """Row slices, with a row that is too wide for one cut into columns."""
    step = _slice_elements(rows)
    columns = [slice(start, start + step) for start in range(0, rows.shape[1], step)]
    return itertools.product(row_slices(rows), columns)


def flat_slices(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same run of elements from each."""
    return zip(*(x.reshape(-1).split(_slice_elements(x)) for x in tensors), strict=True)


def _slice_elements(tensor: Tensor) -> int:
    return min(SLICE_ELEMENTS, _HOST_SLICE_ELEMENTS) if tensor.is_cpu else SLICE_ELEMENTS


def all_finite(tensor: Tensor) -> bool:
    """A finite sum settles it in one pass; only one that overflows needs a look at each element."""
    parts = (as_numbers(x) if x.itemsize == 1 else x for (x,) in flat_slices(tensor))
    return not tensor.is_floating_point() or all(math.isfinite(x.sum()) or x.isfinite().all() for x in parts)
