"""Tells a solution that it is on the contest's GPU, to see whether its failure depends on the machine."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from harness.languages.cache import is_solution_module
from harness.languages.frames import module_of
from harness.languages.triton.runtime import keeping_target
from harness.schema.contest import CAPABILITY

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
_DLPACK_CUDA = 2
_active = False


@contextmanager
def on_a_cpu() -> Iterator[None]:
    """Tensors stay where they are, and libraries are told the truth."""
    with ExitStack() as stack:
        for owner in (torch.cuda, torch.accelerator):
            for name, answer in (("is_available", True), ("device_count", 1)):
                stack.enter_context(mock.patch.object(owner, name, _telling(getattr(owner, name), answer)))
        stack.enter_context(mock.patch.object(torch.version, "cuda", torch.version.cuda or "13.0"))
        stack.enter_context(mock.patch.object(torch, "Generator", _on_the_cpu(torch.Generator)))
        stack.enter_context(mock.patch.object(torch, "Stream", _on_the_cpu(torch.Stream)))
        stack.enter_context(mock.patch(f"{__name__}._active", True))
        stack.enter_context(_AsIfOnGpu())
        yield


@contextmanager
def on_another_gpu() -> Iterator[None]:
    """Whatever is built meanwhile is for the contest's, and will not load."""
    real = torch.cuda.get_device_properties

    class Properties:
        major, minor = CAPABILITY
        name = "NVIDIA B200"

        def __init__(self, device: Any = None) -> None:
            self._real = real(device)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._real, name)

    lists = dict.fromkeys(("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST"), "{}.{}".format(*CAPABILITY))
    # The capability and the name are read from the properties. Triton kernels are compiled for it apart.
    properties = mock.patch.object(torch.cuda, "get_device_properties", Properties)
    with keeping_target(), properties, mock.patch.dict(os.environ, lists):
        yield


def for_compiled(function: Callable[..., object], binding: str | None) -> Callable[..., object]:
    """C++ asks a tensor itself where it is, so in `on_a_cpu` it is given tensors that say CUDA."""
    if not _active:
        return function
    disguise = _MockCudaTensor if binding == "torch" else _mock_cuda_dlpack

    def call(*arguments: object) -> object:
        with torch._C.DisableTorchFunction():
            return function(*(disguise(x) if isinstance(x, torch.Tensor) else x for x in arguments))

    return call


class _MockCudaTensor(torch.Tensor):
    plain: torch.Tensor

    def __new__(cls, plain: torch.Tensor) -> "_MockCudaTensor":
        mocked = torch.Tensor._make_subclass(cls, plain, dispatch_device=True)  # type: ignore[call-arg]
        mocked.plain = plain
        return mocked

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.prim.device.default:
            return _GPU
        args, kwargs = tree_map_only(cls, lambda x: x.plain, (args, kwargs or {}))
        return function(*args, **kwargs)


def _mock_cuda_dlpack(plain: torch.Tensor) -> object:
    import tvm_ffi

    capsule = torch.utils.dlpack.to_dlpack(plain)
    opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = _DLPACK_CUDA  # the device's type follows the pointer
    return tvm_ffi.from_dlpack(capsule)


def _solution_asks() -> bool:
    return is_solution_module(module_of(sys._getframe(2)))


def _telling(real: Callable[[], object], answer: object) -> Callable[[], object]:
    return lambda: answer if _solution_asks() else real()


def _on_the_cpu(kind: type) -> type:
    class Kind(type):
        def __call__(cls, *_: Any, **__: Any) -> Any:
            return kind("cpu")

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind)

    return Kind(kind.__name__, (), {})


class _AsIfOnGpu(TorchFunctionMode):
    _ANSWERS = (("is_cuda", True), ("is_cpu", False), ("device", _GPU), ("get_device", 0))

    def __exit__(self, *error: Any) -> None:
        if torch._C._len_torch_function_stack():  # a build takes the active modes for the solution's own
            super().__exit__(*error)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", None)
        asked = function.__self__.__name__ if name == "__get__" else name
        if function is torch.device:
            return function(*args, **kwargs or {})
        if asked in dict(self._ANSWERS) and _solution_asks():
            return dict(self._ANSWERS)[asked]
        if asked in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        if asked == "to":
            args = [_CPU if type(value) in (torch.device, str, int) else value for value in args]
        return function(*args, **kwargs)
