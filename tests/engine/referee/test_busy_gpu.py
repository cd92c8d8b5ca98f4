"""A time that another program disturbed is taken again, or not recorded."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import toys
from harness.engine.referee.tasks import judge
from harness.schema.measurement import Measurement

PROGRAM = """
import time, torch
x = torch.randn(4096, 4096, device="cuda")
(x @ x).sum().item()
print(flush=True)
end = time.monotonic() + {busy_s}
while time.monotonic() < end:
    (x @ x).sum().item()
input()
"""


@contextmanager
def neighbour(busy_s):
    command = [sys.executable, "-c", PROGRAM.format(busy_s=busy_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        yield
        program.kill()


@pytest.mark.gpu
@pytest.mark.parametrize(("busy_s", "recorded"), [(0, True), (3, True), (100, False)])
def test_on_a_gpu(bench, project, busy_s, recorded):
    alone = bench.evaluate(project.file(), **project.flags, workload="w300").results[0]
    with neighbour(busy_s):
        (result,) = bench.evaluate(project.file(), **project.flags, workload="w300").results
    assert (result.verdict, "gpu-busy" in toys.codes(result, "warning")) == ("pass", not recorded)
    assert alone.latency_ms and bool(result.latency_ms) == recorded


class Timed:
    def __init__(self, disturbed):
        self.timed, self.proxy, self.disturbed = [], SimpleNamespace(left_s=300), iter(disturbed)

    def time(self, _):
        self.proxy.left_s -= 1
        self.timed.append(Measurement("cupti", [1.0], stalls_ms=[2.0 * next(self.disturbed)] * 5))


def time(*comparisons, stays_busy=False):
    pool = SimpleNamespace(wait_for_spares=lambda: None, gpu_stays_busy=stays_busy)
    judge._time(SimpleNamespace(pool=pool, comparisons=list(comparisons), large=False, cases=[0]), 0)
    return pool.gpu_stays_busy


def test_candidate_and_baseline_are_timed_again_together_at_no_cost_to_them(monkeypatch):
    monkeypatch.setattr(judge, "_PAUSE_S", 0)
    both = Timed([True, False, False]), Timed([False, True, False])
    assert not time(*both)
    assert [(len(c.timed), c.timed[0].disturbed, c.proxy.left_s) for c in both] == [(1, False, 299)] * 2


def test_a_gpu_that_stayed_busy_is_not_waited_for_again():
    assert time(comparison := Timed([True]), stays_busy=True)
    assert comparison.timed[0].disturbed
