from types import SimpleNamespace

import pytest

import toys
from harness.commands.evaluate.evaluation import Evaluation
from harness.commands.evaluate.next_step import next_steps
from harness.schema.result import Environment, Finding, ReferenceReport
from harness.solutions.entry import Entry

FAULT = {"verdict": "fail", "findings": [Finding(code="gpu-fault", message="illegal address")]}


SOLUTION = toys.solution("def run(x): ...", toys.doubling())
WORDS = "'my entry' --dataset d --definition toy --workload w1 --device cuda:0 --normalize-keys"


def steps(*fields):
    jobs = [
        toys.job(toys.doubling(), toys.workload(f"w{n}", n=n), SOLUTION, atol=1.0, normalize_keys=True)
        for n in range(len(fields))
    ]
    results = [
        job.unjudged(SOLUTION, ReferenceReport(verdict="pass"), Environment(device="cuda:0")).model_copy(
            update={"timer": "cupti"} | own
        )
        for job, own in zip(jobs, fields, strict=True)
    ]
    run = Evaluation(
        SimpleNamespace(spec="d"),
        results,
        [Entry(SOLUTION, "my entry")],
        jobs=dict(zip(map(id, results), jobs, strict=True)),
    )
    return [step.partition(": ")[2] for step in next_steps(run, results)]


def test_the_smallest_fault_comes_before_any_slow_time():
    slow = {"latency_ms": 1, "floor_ms": 0.1}
    assert steps(slow, FAULT, FAULT) == [f"harness sanitize {WORDS}"]


def test_the_slowest_workload_is_profiled():
    times = [{"latency_ms": 1, "floor_ms": 0.4}, {"latency_ms": 1, "speedup": 0.2}, {"latency_ms": 9}]
    assert steps(*times) == [f"harness profile {WORDS}"]


@pytest.mark.parametrize(
    "fields",
    [
        {"latency_ms": 0.0025, "floor_ms": 0.0001},  # little more than a launch
        {"latency_ms": 1, "floor_ms": 0.6, "speedup": 0.97},
        {"latency_ms": 1, "speedup": 0.1, "timer": "wall-clock"},
        {"findings": [Finding(code="nondeterministic", message="atomics", severity="warning")]},
        {"verdict": "fail", "findings": [Finding(code="mismatch", message="wrong")]},
    ],
)
def test_nothing_is_suggested_without_cause(fields):
    assert steps(fields) == []
