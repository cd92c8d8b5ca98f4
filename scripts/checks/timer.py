"""Compare our timer with FlashInfer's `bench_gpu_time_with_cupti`, given the same flush.

    python -m scripts.checks.timer        needs a GPU, flashinfer-python and cupti-python

Exits 1 if a case differs by more than both 3% and 0.1 µs. Each timer gets a process of its own,
since each takes over CUPTI.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch

ITERATIONS = 300


def cases() -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    calls: dict[str, Callable[[], object]] = {}
    for kib in (4, 1024, 32 * 1024, 256 * 1024):
        x = torch.randn(kib * 256, device="cuda")
        calls[f"scale {kib} KiB"] = partial(torch.mul, x, 2.0, out=torch.empty_like(x))
    a = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    calls["matmul 2048"] = partial(torch.matmul, a, a, out=torch.empty_like(a))
    big = torch.randn(1 << 25, device="cuda")
    spare = torch.empty_like(big)
    calls["copy, then scale"] = lambda: spare.copy_(big).mul_(2.0)
    return calls


def ours_us(call: Callable[[], object]) -> float:
    from harness.engine.gpu.timing import measure

    measurement = measure(call, iterations=ITERATIONS)
    if measurement.timer != "cupti":
        sys.exit("CUPTI is unavailable here, so there is nothing to compare")
    return measurement.median_ms * 1e3


def flashinfer_us(call: Callable[[], object]) -> float:
    from flashinfer.testing import utils

    # Recent FlashInfer reads its flush buffer; the contest's version writes it.
    utils.make_l2_flush = lambda size, device: torch.empty(size, dtype=torch.int8, device=device).zero_
    times = utils.bench_gpu_time_with_cupti(call, dry_run_iters=10, repeat_iters=ITERATIONS)
    return statistics.median(times) * 1e3


def main() -> int:
    timers = {"ours": ours_us, "flashinfer": flashinfer_us}
    if len(sys.argv) > 1:
        print(json.dumps({name: timers[sys.argv[1]](call) for name, call in cases().items()}))
        return 0
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, __file__, timer]).splitlines()[-1])
        for timer in timers
    )
    print(f"{torch.cuda.get_device_name()}\n{'case':20}{'ours µs':>10}{'theirs µs':>11}{'difference':>12}")
    for name in ours:
        print(f"{name:20}{ours[name]:10.2f}{theirs[name]:11.2f}{ours[name] / theirs[name] - 1:12.1%}")
    return int(any(abs(ours[name] - theirs[name]) > max(0.1, 0.03 * theirs[name]) for name in ours))


if __name__ == "__main__":
    sys.exit(main())
