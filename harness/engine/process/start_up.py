"""What a child does on other threads while it imports, which takes most of its start."""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from harness.engine.gpu.devices import driver
from harness.schema.device import Device

# CUDA loads each group of torch's kernels on first use, in about 20 ms. A missing one costs only that.
_CHECKS_USE: list[Callable[[Any], object]] = [
    lambda x: x.norm(),
    lambda x: x.equal(x.clone()),
    lambda x: x.sum(),
    lambda x: x.zero_(),
    lambda x: x.nan_to_num(),
    lambda x: x.isfinite(),
    lambda x: x.max(),
    lambda x: x.double(),
    lambda x: x.sigmoid(),
    lambda x: x.where(x > 0, x),
    lambda x: x - x,
    lambda x: x / x,
    lambda x: x.int() & 1,
]


@contextmanager
def warming_up(device: Device, *, judges: bool) -> Iterator[ThreadPoolExecutor]:
    """Take the GPU while torch loads, then load kernels while the block runs.

    Errors are dropped: the real work will meet them, and report them better.
    """
    import numpy  # noqa: F401  (it sets variables as it loads, which is unsafe while a thread reads them)

    with ThreadPoolExecutor(4) as threads:
        if device.is_gpu:
            threads.submit(_create_context)
        import torch

        operations = [lambda x: torch.cat([x, x]), *(_CHECKS_USE if judges else _CHECKS_USE[1:4])]
        if device.is_gpu:
            threads.map(lambda operation: operation(torch.empty(8, device=device)), operations)
        yield threads


def _create_context() -> None:
    """The one that torch will use."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if driver().cuInit(0) == 0 and driver().cuDeviceGet(ctypes.byref(device), 0) == 0:
        driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
