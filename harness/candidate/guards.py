"""Checks that only the candidate's own process can make. They stop mistakes and known cheats, no more."""

import inspect
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from harness.judge.tensors import as_bytes, same_bits
from harness.model.result import Finding

GUARD_BYTES = 4096
_GUARD_VALUE = 0x5A
_THREAD_WAIT_S = 0.2


class GuardedBuffer:
    """An output with a margin of known bytes on each side."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: str) -> None:
        size = torch.Size(shape).numel() * dtype.itemsize
        self._whole = torch.full((size + 2 * GUARD_BYTES,), _GUARD_VALUE, dtype=torch.uint8, device=device)
        # Through DLPack, so that the tensor starts its own storage, as one from torch.empty would.
        inside = self._whole[GUARD_BYTES : GUARD_BYTES + size]
        self.tensor = (
            torch.from_dlpack(inside).view(dtype).view(tuple(shape))
            if size
            else torch.empty(tuple(shape), dtype=dtype, device=device)
        )

    def overrun(self, name: str) -> Finding | None:
        margins = torch.stack([self._whole[:GUARD_BYTES], self._whole[-GUARD_BYTES:]])
        before, after = (margins != _GUARD_VALUE).sum(dim=1).tolist()
        if not before and not after:
            return None
        sides = [f"{n} bytes {side}" for n, side in ((before, "before"), (after, "after")) if n]
        message = f"wrote {' and '.join(sides)} the output's memory; check the masks on its stores"
        return Finding(code="out-of-bounds-write", message=message, output=name)


def disguise(name: str, value: Tensor) -> Finding | None:
    """A tensor that could run code, or hold no data, when it is read."""
    if type(value) not in (Tensor, torch.nn.Parameter):
        what = f"a {type(value).__name__}, not a plain torch.Tensor"
    elif overridden := [key for key in vars(value) if hasattr(Tensor, key)]:
        what = f"a tensor with its own {overridden[0]!r}"
    elif value.is_meta or value.layout != torch.strided:
        what = "a tensor without dense data"
    elif torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        what = "under a torch mode that the call left active"
    else:
        return None
    message = f"the output is {what}, so its work could be put off until after the timed call"
    return Finding(code="lazy-output", message=message, output=name)


class Instruments:
    """Notices when a function that timing or checking relies on has been replaced."""

    def __init__(self) -> None:
        ours = [module for name, module in sys.modules.items() if name.startswith("harness.")]
        classes = [
            value
            for module in ours
            for value in vars(module).values()
            if inspect.isclass(value) and value.__module__.startswith("harness.candidate.")
        ]
        watched: list[tuple[Any, str]] = [
            (owner, name)
            for owner in (*ours, *classes)
            for name, value in vars(owner).items()
            if callable(value) or isinstance(value, property)
        ]
        for owner, names in (
            (time, "time perf_counter perf_counter_ns monotonic"),
            (statistics, "median mean"),
            (json, "dumps"),
            (BaseModel, "model_dump"),
            (torch, "equal"),
            (torch.cuda, "synchronize Event"),
            (torch.cuda.Event, "record synchronize elapsed_time"),
            (Tensor, "zero_ fill_ copy_ clone"),
        ):
            watched += [(owner, name) for name in names.split()]
        # An inherited method is recorded as None, so overriding it shows too.
        found = [(owner, name, vars(owner).get(name)) for owner, name in watched]
        self._originals = [
            (owner, name, value, value.__code__ if inspect.isfunction(value) else None)
            for owner, name, value in found
        ]

    def tampering(self) -> Finding | None:
        for owner, name, value, code in self._originals:
            if owner.__dict__.get(name) is not value or (code and value.__code__ is not code):
                message = f"{owner.__name__}.{name} was replaced, so times and checks cannot be trusted"
                return Finding(code="patched-timer", message=message)
        return None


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
