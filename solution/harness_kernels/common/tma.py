"""Tensor maps: how TMA is told of a tensor."""

import ctypes
import functools
from typing import NamedTuple

from .driver import checked


class Boxes(NamedTuple):
    """A tensor of 16-bit numbers that TMA reads box by box. Axes are listed innermost first."""

    address: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all axes but the first, which is dense
    box: tuple[int, ...]
    l2_promotion: int = 128  # bytes that L2 fetches together: 64, 128 or 256


@functools.lru_cache(maxsize=1024)  # torch hands out the same addresses again and again
def tensor_map(boxes: Boxes) -> bytes:
    """With 128-byte swizzling and zeros past the tensor's end. Needs a current context."""
    from cuda.bindings import driver

    encoded = checked(
        *driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(boxes.sizes),
            boxes.address,
            [driver.cuuint64_t(size) for size in boxes.sizes],
            [driver.cuuint64_t(stride) for stride in boxes.byte_strides],
            [driver.cuuint32_t(size) for size in boxes.box],
            [driver.cuuint32_t(1) for _ in boxes.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{boxes.l2_promotion}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    descriptor = ctypes.string_at(encoded.getPtr(), 128)
    return patch_small_map(descriptor, boxes, checked(*driver.cuDriverGetVersion()))


def patch_small_map(descriptor: bytes, boxes: Boxes, driver_version: int) -> bytes:
    """Drivers up to 13.1 can set bit 85 for a tensor under 128 KiB, and Blackwell then reads outside it."""
    strides = zip(boxes.sizes, (2, *boxes.byte_strides), strict=True)
    memory_bytes = 2 + sum((size - 1) * stride for size, stride in strides)
    if driver_version > 13010 or memory_bytes >= 128 * 1024:
        return descriptor
    return (int.from_bytes(descriptor, "little") & ~(1 << 85)).to_bytes(len(descriptor), "little")
