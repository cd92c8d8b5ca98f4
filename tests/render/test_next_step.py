import pytest

from harness.model.result import Environment, Finding, Result
from harness.render.next_step import next_steps

FAULT = {"verdict": "fail", "findings": [Finding(code="gpu-fault", message="illegal address")]}


def steps(*fields):
    results = []
    for n, own in enumerate(fields):
        replay = f"harness evaluate 'my entry' --workload w{n} --seed 0 --atol 1.0 --normalize-keys"
        about = {"solution": "k", "definition": "d", "workload": f"w{n}", "axes": {"n": n}, "replay": replay}
        about |= {"verdict": "pass", "timer": "cupti", "environment": Environment(device="cuda:0")}
        results.append(Result(**about | own))
    return [step.partition(": ")[2] for step in next_steps(results)]


def test_the_smallest_fault_comes_before_any_slow_time():
    slow = {"latency_ms": 1, "floor_ms": 0.1}
    assert steps(slow, FAULT, FAULT) == ["harness sanitize 'my entry' --workload w1 --normalize-keys"]


def test_the_slowest_workload_is_profiled():
    times = [{"latency_ms": 1, "floor_ms": 0.4}, {"latency_ms": 1, "speedup": 0.2}, {"latency_ms": 9}]
    assert steps(*times) == ["harness profile 'my entry' --workload w1 --normalize-keys"]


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
