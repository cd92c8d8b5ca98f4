"""Tensors between two processes, as raw bytes in a mapped file. The two sides take turns."""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.gpu.devices import driver
from harness.judge.tensors import as_bytes, dtype_name, torch_dtype

_ALIGNMENT = 256
_SMALLEST_BYTES = 64 << 20  # growing means pinning everything again
_PINNED_BYTES = 4 << 30  # beyond this, locking pages would starve the machine


class Arena:
    def __init__(self, descriptor: int, device: str) -> None:
        self._descriptor = descriptor
        self._device = device
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._pinned = False

    def pack(self, values: Sequence[Any]) -> list[Any]:
        """Write the tensors, and describe them in JSON. Numbers and None stand for themselves."""
        described: list[Any] = []
        writes = []
        end = 0
        for value in values:
            if not isinstance(value, Tensor):
                described.append(value)
                continue
            offset = None if value.is_meta else end
            described.append({"shape": list(value.shape), "dtype": dtype_name(value.dtype), "offset": offset})
            if not value.is_meta:
                writes.append((end, value))
                end += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.reserve(end)
        for offset, tensor in writes:
            self._bytes[offset : offset + tensor.nbytes].copy_(as_bytes(tensor))
        return described

    def reserve(self, size: int = _SMALLEST_BYTES) -> None:
        if size > os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, max(_SMALLEST_BYTES, 1 << (size - 1).bit_length()))
        self._map(size)

    def unpack(self, described: Sequence[Any]) -> list[Any]:
        """Copies on our device, which the other side can no longer change."""
        return [self._read(**item) if isinstance(item, dict) else item for item in described]

    def close(self) -> None:
        self._unmap()

    def _read(self, shape: list[int], dtype: str, offset: int | None) -> Tensor:
        tensor = torch.empty(
            shape, dtype=torch_dtype(dtype), device="meta" if offset is None else self._device
        )
        if offset is not None:
            end = offset + math.prod(shape) * tensor.itemsize
            self._map(end)
            as_bytes(tensor).copy_(self._bytes[offset:end])
        return tensor

    def _map(self, needed: int) -> None:
        if needed <= len(self._bytes):
            return
        self._unmap()
        size = os.fstat(self._descriptor).st_size
        self._bytes = torch.frombuffer(mmap.mmap(self._descriptor, size), dtype=torch.uint8)
        if self._device != "cpu" and size <= _PINNED_BYTES:
            # Several times faster to and from the GPU. The driver's call, unlike the runtime's, leaves no
            # error behind for torch to trip over if it is refused.
            address = ctypes.c_void_p(self._bytes.data_ptr())
            self._pinned = driver().cuMemHostRegister_v2(address, ctypes.c_size_t(size), 0) == 0

    def _unmap(self) -> None:
        if self._pinned:
            driver().cuMemHostUnregister(ctypes.c_void_p(self._bytes.data_ptr()))
        self._bytes, self._pinned = torch.empty(0, dtype=torch.uint8), False
