"""Number formats that NumPy lacks. The interpreter holds bf16 and fp8 values as unsigned bit patterns."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_FP8 = {  # the value of each of the 256 codes
    name: torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()
    for name, dtype in (("fp8e4nv", torch.float8_e4m3fn), ("fp8e5", torch.float8_e5m2))
}
BIT_PATTERNS = frozenset({"bf16", *_FP8})
NARROW = BIT_PATTERNS | {"fp16"}
_TYPES = (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, *tl.dtype.FP_TYPES)
_STORAGE = {name: interpreter._get_np_dtype(tl.dtype(name)) for name in _TYPES}


def storage_type(dtype: tl.dtype) -> np.dtype:
    """The NumPy type that holds values of `dtype`, which may be a pointer or a block."""
    return _STORAGE.get(dtype.scalar.name) or np.dtype(np.uint64)


def decode(data: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """Numbers that NumPy can compute with: float32 for the narrow floats, anything else as it is."""
    name = dtype.name
    if name not in NARROW:
        return data
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float32) if name == "fp16" else _FP8[name][data]


def encode(values: np.ndarray, dtype: tl.dtype, *, toward_zero: bool = False) -> np.ndarray:
    """Round to `dtype` as the GPU does: to nearest even by default, and saturating for fp8."""
    if dtype.name == "bf16":
        return _encode_bf16(values.astype(np.float32, copy=False), toward_zero)
    if dtype.name in _FP8:
        return _encode_fp8(values, _FP8[dtype.name], toward_zero)
    rounded = values.astype(storage_type(dtype), copy=False)
    if toward_zero:
        return np.where(np.abs(rounded) > np.abs(values), np.nextafter(rounded, 0), rounded)
    return rounded


def truncate_to_tf32(values: np.ndarray) -> np.ndarray:
    """Tensor cores ignore the last 13 bits of a float32 operand."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def _encode_bf16(values: np.ndarray, toward_zero: bool) -> np.ndarray:
    bits = values.view(np.uint32)
    if not toward_zero:
        bits = bits + ((bits >> 16) & 1) + np.uint32(0x7FFF)
    codes = (bits >> 16).astype(np.uint16)
    codes[np.isnan(values)] = 0x7FFF
    return codes


def _encode_fp8(values: np.ndarray, table: np.ndarray, toward_zero: bool) -> np.ndarray:
    steps = table[:128][np.isfinite(table[:128])]
    size = np.abs(values)
    if toward_zero:
        codes = np.searchsorted(steps, size, side="right") - 1
    else:
        midpoints = (steps[:-1] + steps[1:]) / 2
        down, up = np.searchsorted(midpoints, size), np.searchsorted(midpoints, size, side="right")
        codes = np.where(down % 2 == 0, down, up)  # they differ only at a tie
    return np.where(np.isnan(values), 0x7F, codes + 128 * np.signbit(values)).astype(np.uint8)
