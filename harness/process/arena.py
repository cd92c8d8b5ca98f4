"""Tensors between two processes, as raw bytes in a mapped file. The two sides take turns."""

import ctypes
import mmap
import os
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from harness.gpu.devices import driver
from harness.judge.tensors import as_bytes, dtype_name, torch_dtype

_MARK = "\0tensor"  # a key that nothing else in a message has
_ALIGNMENT = 256
_SMALLEST_BYTES = 64 << 20  # growing means pinning everything again
_PINNED_BYTES = 4 << 30  # beyond this, locking pages would starve the machine
_KEPT_BYTES = 16 << 20  # on a CPU, a larger tensor gives its pages back as it is read, this many at a time


class Arena:
    def __init__(self, descriptor: int, device: str) -> None:
        self._descriptor = descriptor
        self._device = device
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._pinned = False
        self._placed: list[tuple[int, Tensor]] = []
        self._end = 0

    def place(self, tensor: Tensor) -> dict[str, Any]:
        """Describe in JSON where `flush` will write it."""
        offset = None
        if not tensor.is_meta:
            offset = self._end
            self._placed.append((offset, tensor))
            self._end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return {_MARK: [list(tensor.shape), dtype_name(tensor.dtype), offset]}

    def flush(self) -> None:
        placed, end, self._placed, self._end = self._placed, self._end, [], 0
        self.reserve(end)
        for offset, tensor in placed:
            self._bytes[offset : offset + tensor.nbytes].copy_(as_bytes(tensor))

    def reserve(self, size: int = _SMALLEST_BYTES) -> None:
        if size > os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, max(_SMALLEST_BYTES, 1 << (size - 1).bit_length()))
        self._map(size)

    def read(self, described: dict[str, Any]) -> Tensor | dict[str, Any]:
        """What `place` described, as a copy on our device, which the other side can no longer change."""
        if _MARK not in described:
            return described
        shape, dtype, offset = described[_MARK]
        tensor = torch.empty(
            shape, dtype=torch_dtype(dtype), device="meta" if offset is None else self._device
        )
        if offset is not None:
            end = offset + tensor.nbytes
            self._map(end)
            if self._device == "cpu" and tensor.nbytes > _KEPT_BYTES:
                self._move(offset, as_bytes(tensor))
            else:
                as_bytes(tensor).copy_(self._bytes[offset:end])
        return tensor

    def _move(self, offset: int, target: Tensor) -> None:
        for part in target.split(_KEPT_BYTES):
            part.copy_(self._bytes[offset : offset + len(part)])
            first = offset + -offset % mmap.PAGESIZE  # whole pages only: a neighbour may be unread
            offset += len(part)
            if length := max(offset - first, 0) // mmap.PAGESIZE * mmap.PAGESIZE:
                with suppress(AttributeError, OSError):  # not every system can
                    self._file.madvise(mmap.MADV_REMOVE, first, length)

    def _map(self, needed: int) -> None:
        if needed <= len(self._bytes):
            return
        self.close()
        size = os.fstat(self._descriptor).st_size
        self._file = mmap.mmap(self._descriptor, size)
        self._bytes = torch.frombuffer(self._file, dtype=torch.uint8)
        if self._device != "cpu" and size <= _PINNED_BYTES:
            # Several times faster to and from the GPU. The driver's call, unlike the runtime's, leaves no
            # error behind for torch to trip over if it is refused.
            address = ctypes.c_void_p(self._bytes.data_ptr())
            self._pinned = driver().cuMemHostRegister_v2(address, ctypes.c_size_t(size), 0) == 0

    def close(self) -> None:
        if self._pinned:
            driver().cuMemHostUnregister(ctypes.c_void_p(self._bytes.data_ptr()))
        self._bytes, self._pinned = torch.empty(0, dtype=torch.uint8), False
