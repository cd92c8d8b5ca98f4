"""Timing as the contest does it: call by call, on a cold L2, from a call's first GPU activity to its last."""

import ctypes
import functools
import math
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from harness.engine.gpu import lease
from harness.engine.gpu.cupti import Tracer, open_tracer
from harness.engine.gpu.devices import driver
from harness.schema.device import Device
from harness.schema.measurement import Measurement, Unordered, attribute, unordered

Thunk = Callable[[], object]
Unread = Callable[[], Measurement]  # it needs only the host, and must be called before the next run

_PERSISTING_L2_LIMIT = 6  # CU_LIMIT_PERSISTING_L2_CACHE_SIZE
_MATMUL_SIDE = 8192


def nothing() -> None:
    """The default for `before` and `after`."""


def measure(call: Thunk, **options: Any) -> Measurement:
    return run_timed(call, **options)()


@lease.alone()
def run_timed(
    call: Thunk,
    *,
    warmup: int = 10,
    iterations: int = 50,
    before: Thunk = nothing,
    after: Thunk = nothing,
    device: str = "cuda",
    cpu_budget_s: float = math.inf,
) -> Unread:
    """Time `iterations` calls. `before` and `after` run around each timed call, outside its span.

    A CPU stops early, once its timed calls have used up `cpu_budget_s`.
    """
    if Device(device).timer == "wall-clock":
        measurement = _with_wall_clock(call, warmup, iterations, before, after, cpu_budget_s)
        return lambda: measurement
    tracer = open_tracer()
    for _ in range(warmup):
        _flush_buffer().zero_()
        call()
    torch.cuda.synchronize()
    if tracer is None:
        measurement = _with_events(call, iterations, before, after)
        return lambda: measurement
    return _with_cupti(tracer, call, iterations, before, after)


def flush_l2() -> None:
    """Write a buffer of twice the L2's size, as the contest does; reading one gives shorter times."""
    driver().cuCtxResetPersistingL2Cache()  # lines marked as persisting would survive the write
    _flush_buffer().zero_()


def persisting_l2_bytes() -> int:
    """How much of the L2 is set aside for lines that a flush does not evict."""
    limit = ctypes.c_size_t()
    driver().cuCtxGetLimit(ctypes.byref(limit), _PERSISTING_L2_LIMIT)
    return limit.value


def copy_bandwidth_gb_s() -> float:
    """Bytes read plus bytes written per second, in a copy far larger than the L2."""
    source = torch.randint(0, 256, (5 * _flush_buffer().numel(),), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.numel() / _queued_ms(lambda: target.copy_(source)) / 1e6


@functools.cache
def matmul_tflop_s(dtype: torch.dtype) -> float | None:
    """cuBLAS's rate on a large product. None unless the tensor cores take the type as it is."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float8_e4m3fn):
        return None
    try:
        return 2 * _MATMUL_SIDE**3 / _queued_ms(square_product(_MATMUL_SIDE, dtype, "cuda")) / 1e9
    except RuntimeError:  # no FP8 on this GPU, or no memory to spare
        return None


def square_product(side: int, dtype: torch.dtype, device: str) -> Callable[[], torch.Tensor]:
    """Of random values, since a GPU multiplies zeros faster."""
    a, one = (
        torch.randn(side, side, dtype=torch.bfloat16, device=device).to(dtype),
        torch.ones((), device=device),
    )
    if dtype.itemsize > 1:
        return lambda: a @ a.T
    return lambda: torch._scaled_mm(a, a.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


@lease.alone()
def _queued_ms(call: Thunk) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]  # CUPTI is slow to start
    for event in events:  # queued behind one another, so that no interval includes a launch
        call()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def unordered_work(call: Thunk) -> Unordered:
    """The call's activities that are not ordered with the caller's stream.

    The caller's stream is held busy while the call queues its work, and gets a marker afterwards. Work
    that is forked and joined properly then runs between the two; anything else shows outside them.
    """
    tracer = open_tracer()
    if tracer is None:
        return Unordered([], [])
    with tracer.recording():
        torch.cuda._sleep(20_000_000)  # cycles: about 10 ms
        start = tracer.now()
        call()
        end = tracer.now()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
    return unordered(tracer.read(), start, end, tracer.waits)


def _with_cupti(tracer: Tracer, call: Thunk, iterations: int, before: Thunk, after: Thunk) -> Unread:
    windows = []
    synchronize = torch._C._cuda_synchronize  # the public one makes several more calls for CUPTI to record
    with tracer.recording():
        for _ in range(iterations):
            before()
            flush_l2()
            synchronize()
            start = tracer.now()
            call()
            returned = tracer.now()
            synchronize()
            windows.append((start, returned, tracer.now()))
            after()
    return lambda: attribute(tracer.read(), windows)


def _with_events(call: Thunk, iterations: int, before: Thunk, after: Thunk) -> Measurement:
    measurement = Measurement("cuda-events")
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(iterations):
        before()
        flush_l2()
        torch.cuda.synchronize()
        start = perf_counter()
        first.record()
        call()
        torch.cuda.synchronize()  # the whole device, so that no stream escapes
        last.record()
        last.synchronize()
        measurement.walls_ms.append((perf_counter() - start) * 1e3)
        measurement.spans_ms.append(first.elapsed_time(last))
        measurement.stalls_ms.append(measurement.walls_ms[-1] - measurement.spans_ms[-1])
        after()
    return measurement


def _with_wall_clock(
    call: Thunk, warmup: int, iterations: int, before: Thunk, after: Thunk, budget_s: float
) -> Measurement:
    measurement = Measurement("wall-clock")
    for _ in range(warmup):
        call()
    while len(measurement.spans_ms) < iterations and sum(measurement.spans_ms) < budget_s * 1e3:
        before()
        start = perf_counter()
        call()
        measurement.spans_ms.append((perf_counter() - start) * 1e3)
        after()
    measurement.walls_ms = list(measurement.spans_ms)
    return measurement


@functools.cache
def _flush_buffer() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.empty(2 * l2_bytes, dtype=torch.int8, device="cuda")
