"""What a child does beside importing torch, which takes most of its start."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.gpu.devices import driver
from harness.process.child import Parent


@contextmanager
def starting(parent: Parent, device: str, begin: Callable[..., None] = lambda: None) -> Iterator[None]:
    """While the block imports, a thread waits for the parent's first message and then takes the GPU.

    So a process may be started on a guess: it touches no GPU until it is told. `begin` gets that message.
    """
    from concurrent.futures import ThreadPoolExecutor  # late, so that the caller starts its children sooner

    import numpy  # noqa: F401  (it sets variables as it loads, which is unsafe while a thread reads them)

    def when_told() -> None:
        begin(**parent.receive())
        if device != "cpu":
            _create_context()

    with ThreadPoolExecutor(1) as thread:
        told = thread.submit(when_told)
        yield
    told.result()


def _create_context() -> None:
    """The one that torch will use. If this fails, so will torch, with a better message."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if driver().cuInit(0) == 0 and driver().cuDeviceGet(ctypes.byref(device), 0) == 0:
        driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
