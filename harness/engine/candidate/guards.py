"""Checks that only the candidate's own process can make. They stop mistakes and known cheats, no more."""

import inspect
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from itertools import chain, compress, count
from operator import attrgetter, is_not
from types import FrameType
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from harness.judge.tensors import as_bytes, same_bits
from harness.languages.frames import within
from harness.schema.device import Device
from harness.schema.result import Finding

GUARD_BYTES = 4096
_GUARD_VALUE = 0x5A
_THREAD_WAIT_S = 0.2
_TENSOR_LIBRARIES = ("torch", "triton")
_PYTHON_KEY = torch._C.DispatchKey.Python


class GuardedBuffer:
    """An output with a margin of known bytes on each side."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: Device) -> None:
        size = torch.Size(shape).numel() * dtype.itemsize
        whole = torch.full((size + 2 * GUARD_BYTES,), _GUARD_VALUE, dtype=torch.uint8, device=device)
        # Through DLPack, so that the tensor starts its own storage, as one from torch.empty would.
        inside = whole[GUARD_BYTES : GUARD_BYTES + size]
        self.tensor = (
            torch.from_dlpack(inside).view(dtype).view(tuple(shape))
            if size
            else torch.empty(tuple(shape), dtype=dtype, device=device)
        )
        self.margins = whole[:GUARD_BYTES], whole[-GUARD_BYTES:]

    def overrun(self, name: str) -> Finding | None:
        before, after = (torch.stack(self.margins) != _GUARD_VALUE).sum(dim=1).tolist()
        if not before and not after:
            return None
        sides = [f"{n} bytes {side}" for n, side in ((before, "before"), (after, "after")) if n]
        message = f"wrote {' and '.join(sides)} the output's memory; check the masks on its stores"
        return Finding(code="out-of-bounds-write", message=message, output=name)


class TensorSnapshot:
    """What contiguous tensors hold now. On a GPU one comparison of them all costs as much as one of each."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._views = [as_bytes(tensor) for tensor in tensors]
        self._held = torch.cat(self._views) if tensors else None

    def holds(self) -> bool:
        return self._held is None or torch.equal(torch.cat(self._views), self._held)


def items(returned: Any) -> list[Any]:
    """What a tuple or a list holds. A subclass's own `__iter__` could do the work after the timed call."""
    kind = next((kind for kind in (tuple, list) if issubclass(type(returned), kind)), None)
    return list(kind.__iter__(returned)) if kind else [returned]


def bare(value: Tensor) -> Tensor | None:
    """The same memory, without whatever a subclass or the instance has added.

    None unless its values lie in memory of its own, where they can be read without running its code.
    """
    with torch._C.DisableTorchFunctionSubclass():
        if torch._C._dispatch_keys(value).has(_PYTHON_KEY):
            return None
        plain = Tensor.detach(value)
    return plain if not plain.is_meta and plain.layout == torch.strided else None


def disguise(value: Tensor) -> str | None:
    """How a tensor could run the solution's code when it is read."""
    if type(value) not in (Tensor, torch.nn.Parameter):
        return f"a {type(value).__name__}, not a plain torch.Tensor"
    overridden = [key for key, member in vars(value).items() if callable(member) and hasattr(Tensor, key)]
    return f"a tensor with its own {overridden[0]!r}" if overridden else None


class OwnModes:
    """A function, with the torch modes that it leaves active (a default device is one) kept to its own calls.

    None of them then sees our operations, so none can change them or put off work until then.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.__wrapped__ = function
        self._function_modes: list[Any] = []
        self._dispatch_modes: list[Any] = []
        self._set_aside()  # those from its import

    def __call__(self, *arguments: object) -> object:
        return self.around(self.__wrapped__, arguments)

    def around(self, function: Callable[..., object], arguments: Sequence[object]) -> object:
        callers = _get_current_function_mode_stack()
        watching = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else []
        for mode in self._function_modes:
            torch._C._push_on_torch_function_stack(mode)
        for mode in self._dispatch_modes:
            _push_mode(mode)
        try:
            return function(*arguments)
        finally:
            self._set_aside()
            for mode in callers:  # such as a preview's, which must not outlast it
                torch._C._push_on_torch_function_stack(mode)
                self._function_modes = [own for own in self._function_modes if own is not mode]
            for watcher in watching:
                _push_mode(watcher)
                self._dispatch_modes = [own for own in self._dispatch_modes if own is not watcher]

    @property
    def unusual(self) -> bool:
        return any(type(mode) is not DeviceContext for mode in self._function_modes + self._dispatch_modes)

    def _set_aside(self) -> None:
        depth = torch._C._len_torch_function_stack()
        self._function_modes = [torch._C._pop_torch_function_stack() for _ in range(depth)][::-1]
        self._dispatch_modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())][::-1]


def allow_labels() -> None:
    """A build of torch without CUDA raises on a profiler's label, which changes no result."""
    if torch.version.cuda is None:
        vars(torch.cuda.nvtx)["_nvtx"] = _NoLabels()


class _NoLabels:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_: 0


class PatchDetector:
    """Notices when a function that timing or checking relies on has been replaced."""

    def __init__(self) -> None:
        ours = [module for name, module in sys.modules.items() if name.startswith("harness.")]
        classes = [
            value
            for module in ours
            for value in vars(module).values()
            if inspect.isclass(value) and within(value.__module__, str(__package__))
        ]
        watched: list[tuple[Any, str]] = [
            (owner, name)
            for owner in (*ours, *classes, Device)
            for name, value in vars(owner).items()
            if callable(value) or isinstance(value, property)
        ]
        for owner, names in (
            (time, "time perf_counter perf_counter_ns monotonic"),
            (statistics, "median mean"),
            (json, "dumps"),
            (BaseModel, "model_dump"),
            (torch, "cat equal"),
            (torch.cuda, "synchronize Event"),
            (torch._C, "_cuda_synchronize"),
            (torch.cuda.Event, "record synchronize elapsed_time"),
            (Tensor, "zero_ fill_ copy_ clone"),
        ):
            watched += [(owner, name) for name in names.split()]
        # An inherited method is recorded as None, so overriding it shows too.
        self._names = watched
        self._places = [(vars(owner), name) for owner, name in watched]
        self._values = self._current()
        self._functions = {i: x for i, x in enumerate(self._values) if inspect.isfunction(x)}
        self._code = [function.__code__ for function in self._functions.values()]

    def tampering(self) -> Finding | None:
        """Asked after every request, so the thousand or so comparisons run in C."""
        code = map(attrgetter("__code__"), self._functions.values())
        replaced = chain(
            compress(count(), map(is_not, self._current(), self._values)),
            compress(self._functions, map(is_not, code, self._code)),
        )
        if (index := next(replaced, None)) is None:
            return None
        owner, name = self._names[index]
        message = f"{owner.__name__}.{name} was replaced, so times and checks cannot be trusted"
        return Finding(code="patched-timer", message=message)

    def _current(self) -> list[object]:
        return [members.get(name) for members, name in self._places]


class NewThreads:
    """Sees whether a thread that a call starts works on tensors after the call. An idle one does no harm."""

    def __init__(self) -> None:
        self.worked_late = False
        self._returned = self._done = False

    def during(self, call: Callable[[], None]) -> list[threading.Thread]:
        """The threads that the call leaves alive."""
        known, profile = set(threading.enumerate()), threading.getprofile()
        threading.setprofile(self._see)
        try:
            call()
        except BaseException:
            self.stop()
            raise
        finally:
            self._returned = True
            threading.setprofile(profile)
        return [thread for thread in threading.enumerate() if thread not in known]

    def stop(self) -> None:
        self._done = True

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if self._done:
            sys.setprofile(None)
        elif self._returned:
            built_in = event.startswith("c_")
            module = function.__module__ if built_in else frame.f_globals.get("__name__")
            method = built_in and isinstance(getattr(function, "__self__", None), Tensor)
            self.worked_late |= method or str(module).partition(".")[0] in _TENSOR_LIBRARIES


def background_work(
    started: Sequence[threading.Thread], outputs: Sequence[Tensor], synchronize: Callable[[], None]
) -> bool:
    """Whether outputs still change after the call has returned. `started` are its threads, still running."""
    if threading.active_count() == 1 and not started:
        return False
    snapshot = [as_bytes(output).clone() for output in outputs]
    deadline = time.monotonic() + _THREAD_WAIT_S
    for thread in started:
        thread.join(max(deadline - time.monotonic(), 0))
    if not started:
        time.sleep(0.005)  # a pool's thread, which lives on
    synchronize()
    return not all(same_bits(old, as_bytes(new)) for old, new in zip(snapshot, outputs, strict=True))
