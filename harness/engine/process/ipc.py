"""CUDA IPC: memory on the GPU that two processes both see, so that tensors need not cross the host."""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.gpu.devices import driver

_ANY_PEER = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, the only flag that there is


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


@dataclass(frozen=True)
class IpcBuffer:
    """The referee owns it, so it outlives a crash of the other side. Not every driver can share one."""

    address: int
    size: int
    handle: str
    owned: bool

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}

    def tensor(self) -> Tensor:
        return torch.as_tensor(self, device="cuda")

    def close(self) -> None:
        release = driver().cuMemFree_v2 if self.owned else driver().cuIpcCloseMemHandle
        release(ctypes.c_uint64(self.address))


def create_ipc_buffer(size: int) -> IpcBuffer | None:
    address, handle = ctypes.c_uint64(), _Handle()
    if driver().cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
        return None
    if driver().cuIpcGetMemHandle(ctypes.byref(handle), address):
        driver().cuMemFree_v2(address)
        return None
    return IpcBuffer(address.value, size, bytes(handle).hex(), owned=True)


def open_ipc_buffer(handle: str, size: int) -> IpcBuffer | None:
    address, named = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(handle))
    if driver().cuIpcOpenMemHandle_v2(ctypes.byref(address), named, _ANY_PEER):
        return None
    return IpcBuffer(address.value, size, handle, owned=False)
