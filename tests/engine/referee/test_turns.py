"""A time is taken again if the GPU was not steady, and a comparison goes on until it is decided."""

import itertools
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import toys
from harness.engine.referee import turns, verdict
from harness.schema.device import Device
from harness.schema.measurement import Activity, Clocks, Measurement, clocks_over
from harness.schema.settings import Settings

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


STEADY = Clocks((1980, 1980), (3201, 3201), [])
FALLING = Clocks((1700, 1980), (3201, 3201), ["sw_power_cap"])
HOT = Clocks((1200, 1200), (3201, 3201), ["sw_thermal_slowdown"])
STEPS = []


class Entrant:
    """Each run of calls takes the next of its times, and meets the next of `troubles`."""

    passing, failure, interpreted, slowdown = True, None, False, None

    def __init__(self, times_ms=(1.0,), troubles=()):
        self.timed, self.proxy, self.asked = [], SimpleNamespace(left_s=300, device=Device("cuda")), []
        self._times, self._troubles = itertools.cycle(times_ms), iter(troubles)

    def begin_timing(self, _, settings):
        STEPS.append(("begin", self))
        self.asked.append(settings)
        return settings

    def end_timing(self, _):
        STEPS.append(("end", self))
        self.proxy.left_s -= 1

    def read_times(self):
        STEPS.append(("read", self))
        spans, trouble = [next(self._times)], next(self._troubles, STEADY)
        if trouble == "wrong":
            self.passing = False
        stalls, clocks = [2.0 * (trouble == "busy")] * 5, trouble if isinstance(trouble, Clocks) else STEADY
        calls = [[Activity("kernel", 0, 1, stream=int(trouble == "stream"))]]
        return Measurement("cupti", spans, spans, calls, stream=0, stalls_ms=stalls, clocks=clocks)

    def check_streams(self, index):
        STEPS.append((f"streams {index}", self))


@pytest.fixture
def time(monkeypatch):
    """On a clock that moves only by the calls that are asked for, and by pauses."""

    def timed(*entrants, stays_busy=False, trials=1, **fields):
        pauses = []
        STEPS.clear()
        monkeypatch.setattr(turns, "sleep", pauses.append)
        monkeypatch.setattr(
            turns,
            "monotonic",
            lambda: sum(pauses) + sum(s.iterations for e in entrants for s in e.asked) / 1e3,
        )
        pool = SimpleNamespace(gpu_stays_busy=stays_busy, device=Device("cuda"))
        fields = {"budget_s": None, "max_slowdown": None, "baseline": bool(fields)} | fields
        job, family = (
            SimpleNamespace(settings=Settings(trials=trials), **fields),
            SimpleNamespace(random=False),
        )
        run = SimpleNamespace(pool=pool, job=job, family=family, large=False, cases=[0] * trials)
        run.comparisons = list(entrants)
        turns.time_in_turns(run, 0)
        return pool.gpu_stays_busy

    return timed


@pytest.mark.parametrize("trouble", [FALLING, HOT])
def test_candidate_and_baseline_are_timed_again_together_at_no_cost_to_them(time, trouble):
    both = Entrant([9, 9, 1], [trouble]), Entrant([9, 9, 1], [STEADY, trouble])
    assert not time(*both)
    assert [([m.median_ms for m in e.timed], e.proxy.left_s) for e in both] == [([1], 299)] * 2


def test_only_what_was_disturbed_is_timed_again_and_at_no_cost(time):
    both = Entrant([1, 9, 9, 2], [STEADY, "busy", "busy"]), Entrant([3, 4])
    assert not time(*both, trials=2)
    assert [([m.median_ms for m in e.timed], e.proxy.left_s) for e in both] == [([1, 2], 298), ([3, 4], 298)]


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_only_reading_overlaps_anothers_calls_and_never_in_a_pair(time, count):
    entrants = [Entrant([n + 1, 99, n + 2, n + 3], [STEADY, "busy"]) for n in range(count)]
    assert not time(*entrants, trials=3)
    for n, entrant in enumerate(entrants):
        assert [step for step, whose in STEPS if whose is entrant] == ["begin", "end", "read"] * 4
        assert ([m.median_ms for m in entrant.timed], entrant.proxy.left_s) == ([n + 1, n + 2, n + 3], 297)
    assert [step for step, _ in STEPS if step != "read"] == ["begin", "end"] * 4 * count
    assert (("begin", "read") in itertools.pairwise(step for step, _ in STEPS)) == (count > 2)


def test_other_streams_are_checked_once_the_gpu_is_free(time):
    time(Entrant(), forks := Entrant(troubles=[STEADY, "stream"]), Entrant(), trials=2)
    assert [step for step in STEPS if step[0].startswith("streams")] == STEPS[-1:] == [("streams 1", forks)]


def test_clocks_that_differ_between_the_two_have_moved(time):
    both = Entrant([9, 1], [Clocks((1500, 1500), (3201, 3201), [])]), Entrant()
    time(*both)
    assert both[0].timed[0].median_ms == 1


def test_another_lanes_hang_is_waited_out_and_so_is_its_end(time, monkeypatch):
    at_work = itertools.chain([True] * 100, itertools.repeat(False))
    monkeypatch.setattr(turns.lease, "others_at_work", at_work.__next__)
    assert not time(Entrant(troubles=["busy"] * 102))


def test_a_gpu_that_stayed_busy_is_not_waited_for_again(time):
    assert time(entrant := Entrant(troubles=itertools.repeat("busy")), stays_busy=True)
    assert entrant.timed[0].disturbed and len(entrant.asked) == 1


@pytest.mark.parametrize(
    ("clocks", "attempts", "codes"),
    [
        (Clocks((1965, 1980), (3201, 3201), ["sw_power_cap"]), 1, []),
        (FALLING, 3, ["clocks-moved"]),
        (HOT, 3, ["gpu-throttled"]),
    ],
)
def test_clocks_that_never_settle_keep_their_time_with_a_warning(time, clocks, attempts, codes):
    time(entrant := Entrant(troubles=itertools.repeat(clocks)))
    assert (len(entrant.asked), len(entrant.timed)) == (attempts, 1)
    assert [finding.code for finding in verdict._clock_warnings(clocks_over(entrant.timed))] == codes


def test_further_rounds_decide_and_change_neither_the_time_nor_the_allowance(time):
    candidate, baseline = Entrant([1.07, 1.13, 1.10]), Entrant()
    time(candidate, baseline, trials=3, budget_s=10, max_slowdown=0.05)
    assert candidate.slowdown.outcome == "slower" and 3 < candidate.slowdown.rounds < 20
    assert candidate.asked[:3] == [Settings()] * 3
    assert ([m.median_ms for m in candidate.timed], candidate.proxy.left_s) == ([1.07, 1.13, 1.10], 297)


def test_only_the_undecided_go_on_and_only_within_the_budget(time):
    clear, noisy, baseline = Entrant([3.0]), Entrant([0.6, 1.7]), Entrant()
    time(clear, noisy, baseline, trials=3, budget_s=1)
    assert (clear.slowdown.outcome, len(clear.asked)) == ("slower", 3)
    assert noisy.slowdown.outcome == "undecided"
    assert 900 < 2 * sum(settings.iterations for settings in noisy.asked[3:]) <= 1000


def test_a_gate_decides_a_kernel_that_is_too_slow_for_its_budget(time):
    time(candidate := Entrant([2000.0]), Entrant([1000.0]), budget_s=0, max_slowdown=0.05)
    assert (candidate.slowdown.outcome, [s.iterations for s in candidate.asked]) == ("slower", [50, 3, 3])


@pytest.mark.parametrize("trouble", ["busy", "wrong"])
def test_a_baseline_that_gives_out_in_further_rounds_decides_nothing(time, trouble):
    baseline = Entrant([1, *[0.1] * 999], itertools.chain([STEADY], itertools.repeat(trouble)))
    time(candidate := Entrant(), baseline, budget_s=2, max_slowdown=0.05)
    assert candidate.slowdown.outcome == "undecided"


@pytest.mark.gpu
def test_a_time_comes_with_the_clocks(bench, project):
    (result,) = bench.evaluate(project.file(), **project.flags, workload="w300").results
    assert 100 < result.clocks.sm_mhz[0] <= result.clocks.sm_mhz[1] < 10_000
