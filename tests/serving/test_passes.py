"""Which stored solutions `apply` may offer."""

import pytest

from entry_samples import make_dataset, make_solution, record
from harness.dataset.load import open_dataset
from harness.serving.passes import ranked, read_passes

PASS = [1, 1]


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data")


def offered(data, index=0):
    dataset = open_dataset(str(data))
    axes = dataset.workloads["double"][index].axes
    return [solution.name for solution, _ in ranked(read_passes(dataset)["double"], "H100", axes, {})]


@pytest.mark.parametrize(
    ("runs", "served"),
    [
        ([(PASS, {})], True),
        ([(PASS, {"flags": {"atol": 1e-4}})], True),
        ([(PASS, {"flags": {"atol": 10.0}})], False),
        ([(PASS, {"flags": {"matched_ratio": 0.5}})], False),
        ([(PASS, {"flags": {"judge": "official"}})], False),
        ([(PASS, {"judge_version": 0})], False),
        ([(PASS, {"hardware": "A100"})], False),
        ([([1, None], {})], False),
        ([([1, None], {}), (PASS, {})], True),
        ([([1, None], {}), (PASS, {"flags": {"atol": 10.0}})], False),
        ([([1, None], {"flags": {"seed": 3}}), (PASS, {})], False),
        ([(PASS, {}), ([1, None], {"flags": {"atol": 10.0}})], False),
        ([(PASS, {}), ([1, None], {"flags": {"atol": 1e-9}})], True),
        ([(PASS, {}), ([1, None], {"edge_case": "large"})], False),
    ],
)
def test_only_a_current_strict_pass_with_no_failure_at_any_size(data, runs, served):
    for latencies, fields in runs:
        record(data, make_solution("a"), latencies, **fields)
    assert offered(data) == ["a"] * served


def test_none_that_is_known_to_be_slower_than_the_reference(data):
    for name, latencies in {"slow": [100, 1], "level": [2.01, 2], "fast": [1, 1.5]}.items():
        record(data, make_solution(name), latencies)
    assert offered(data) == ["fast", "level", "slow"]
    record(data, make_solution("fast"), [1, 1.5], reference_latency_ms=2)
    assert (offered(data), offered(data, 1)) == (["fast", "level"], ["slow", "fast", "level"])


def test_the_reference_as_a_baseline_tells_its_time_too(bench, project):
    slow = project.file("time.sleep(0.02); return x * 2", "slow")
    flags = project.flags | {"workload": "w2"}
    dataset, hardware = (
        open_dataset(str(project.dataset)),
        bench.evaluate(slow, **flags).results[0].environment.hardware,
    )
    assert len(ranked(read_passes(dataset)["toy"], hardware, {"n": 2}, {})) == 1
    if not hardware.startswith("CPU"):
        pytest.skip("a sleep before the first launch is no part of a GPU's time")
    bench.evaluate(slow, baseline="reference", **flags)
    assert ranked(read_passes(dataset)["toy"], hardware, {"n": 2}, {}) == []
