"""The patterns of bugs in Triton kernels, from one job each. scripts/checks/debug.py runs all of it."""

import pytest

import planted_bugs
import toys
from harness.dataset.resize import resized
from harness.families import edge_workloads

ALL = planted_bugs.BUGS | planted_bugs.SHAPELESS
# The interpreter is slow on a recurrence, so the script alone runs the other bugs of that family.
QUICK = [name for name in ALL if not name.startswith("prefill") or "between chunks" in name]


def diagnosed(worker, kernel, source):
    definition, axes = planted_bugs.definition_of(kernel)
    model = next(iter(edge_workloads(definition).values()), toys.workload(**axes))
    solution = toys.solution(source, definition, destination_passing=True)
    job = toys.job(definition, resized(definition, model, axes), solution, trials=1, no_compile=True)
    return worker.run(
        job.model_copy(update={"task": "harness.commands.debug.tasks:diagnose", "resized": True})
    )


@pytest.mark.parametrize("name", QUICK)
def test_a_bug_gets_its_pattern_and_no_other(worker, name):
    outcome = diagnosed(worker, ALL[name].kernel, ALL[name].source)
    assert outcome.results[0].verdict == "fail" and outcome.diagnosis.maps
    assert {pattern.code for pattern in outcome.diagnosis.patterns} == ALL[name].patterns


@pytest.mark.parametrize("kernel", ["GEMM", "ATTENTION", "PREFILL"])
def test_the_kernels_are_right_without_them(worker, kernel):
    text = getattr(planted_bugs, kernel)
    assert diagnosed(worker, text, planted_bugs.right_source(text)).results[0].verdict == "pass"
