"""A wait for a processor is no work, so a busy machine cannot make a plain kernel look like a cache."""

import time
from pathlib import Path

import pytest
import torch

from harness.engine.candidate import scheduling
from harness.engine.candidate.scheduling import CpuUsage
from harness.engine.candidate.trial import OutputSpec, Program, Trial
from harness.judge import times
from harness.schema.device import CPU


@pytest.mark.parametrize(
    ("working_ms", "waiting_ms", "left_ms"), [(1, 7, 1), (1, 0, 8), (6, 30, 6), (9, 0, 8)]
)
def test_only_waiting_is_taken_from_a_span(working_ms, waiting_ms, left_ms):
    assert CpuUsage(10, 20).unhindered_ms(8, CpuUsage(10 + working_ms, 20 + waiting_ms)) == left_ms


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs the scheduler's statistics")
def test_the_system_tells_of_this_processs_waits():
    own_ms = int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e6
    assert scheduling.usage(ending=True).waiting_ms >= own_ms > 0


@pytest.mark.parametrize("held_up", [True, False])
def test_a_first_call_that_was_held_up_does_not_look_cached(monkeypatch, held_up):
    slept_ms = []

    def double(x):
        if not slept_ms:
            start = time.perf_counter()
            time.sleep(0.2)
            slept_ms.append(1e3 * (time.perf_counter() - start))

    monkeypatch.setattr(scheduling, "usage", lambda ending: CpuUsage(0, 2 * sum(slept_ms) * held_up))
    trial = Trial(Program(double, False, CPU), {"x": torch.ones(4)}, [OutputSpec("y", [4], "float32", 4)])
    trial.overwrite({"x": torch.zeros(4)})
    assert times.looks_cached(trial.measure(5, lambda: None)) is not held_up
