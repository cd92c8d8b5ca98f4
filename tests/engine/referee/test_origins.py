"""Outputs that no kernel of the solution's made are reported, and no honest mix is."""

import inspect

import pytest

import kernel_origins
import toys
from harness.judge.launches import Launches, ends_with_upload, launches_in
from harness.schema.measurement import Activity
from toys import codes

DEFINITION = toys.definition(
    "def run(x, which):\n    return x * 2\n",
    {"x": ("float32", "n", "d"), "which": ("int32", None)},
    {"y": ("float32", "n", "d")},
    axes={"d": 64},
)
SOLUTION = toys.solution(inspect.getsource(kernel_origins), DEFINITION)
QUICK = {"trials": 1, "iterations": 2, "no_compile": True}


def named(solutions):
    return [pytest.param(name, marks=[pytest.mark.gpu] * ("graph" in name)) for name in solutions]


def judged(worker, name, **settings):
    workload = toys.workload(n=2, scalars={"which": list(kernel_origins.SOLUTIONS).index(name)})
    return worker.run(toys.job(DEFINITION, workload, SOLUTION, **QUICK, **settings)).results[0]


def found(result):
    return result.verdict, [f.code for f in result.findings if f.code != "gpu-busy"]


@pytest.mark.parametrize("name", named(kernel_origins.HONEST))
def test_a_kernel_followed_by_torch_is_a_kernel(worker, name):
    result = judged(worker, name, require_kernel=True)
    assert found(result) == ("pass", []), result.findings


@pytest.mark.parametrize("name", kernel_origins.FROM_TORCH)
def test_an_answer_from_torch_beside_a_kernel_is_reported(worker, name):
    assert found(judged(worker, name)) == ("pass", ["kernels-unused"])


@pytest.mark.parametrize("name", kernel_origins.FROM_HOST)
def test_an_answer_from_the_host_is_reported(worker, name):
    assert found(judged(worker, name)) == ("pass", ["host-computed"])


@pytest.mark.parametrize(("name", "judge"), [("decoy_first", "strict"), ("numpy", "official")])
def test_either_fails_where_a_kernel_is_required(worker, name, judge):
    result = judged(worker, name, require_kernel=True, judge=judge)
    assert (*found(result), result.official, result.latency_ms) == ("fail", ["no-own-kernel"], "PASSED", None)


@pytest.mark.gpu
def test_a_graph_of_torchs_kernels_is_no_kernel_of_its_own(worker):
    result = judged(worker, "torch_in_a_graph", require_kernel=True)
    assert (result.verdict, codes(result)) == ("fail", ["no-own-kernel"])


def test_plain_torch_fails_only_on_request_and_never_as_a_baseline(bench, project):
    options = project.flags | {"workloads": ["w2"], "baseline": "reference", "trials": 1}
    assert found(bench.evaluate(project.file(), **options).results[0]) == ("pass", [])
    report = bench.evaluate(project.file(), **options, require_kernel=True)
    assert (found(report.results[0]), report.baselines[0].verdict) == (("fail", ["no-own-kernel"]), "pass")
    assert "--require-kernel" in report.results[0].replay


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU refuses a call that launches nothing")
@pytest.mark.parametrize(
    ("reference", "body", "warned"),
    [("x.clone()", "x[:]", ["aliased-output"]), ("x.clone()", "x.clone()", []), ("x[:]", "x[:]", [])],
)
def test_a_view_is_reported_where_the_reference_copies(worker, reference, body, warned):
    definition = toys.doubling(f"def run(x): return {reference}")
    solution = toys.solution(f"def run(x): return {body}", definition)
    (result,) = worker.run(toys.job(definition, toys.workload(n=2), solution, **QUICK)).results
    assert (result.verdict, codes(result, "warning")) == ("pass", warned)


def test_launches_are_told_apart_by_name():
    def call(*names):
        return [Activity(name, 0, 1) for name in names]

    fill = "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEE"
    assert launches_in(call("gemv_kernel", fill)) == Launches(own=True, others=False, transfers=False)
    theirs = call("nvjet_tst_64x8_64x16", "triton_poi_fused_mul_0", "memcpy of 4 bytes, device to host")
    assert launches_in(theirs) == Launches(own=False, others=True, transfers=False)
    upload = call("decoy", "memcpy of 512 bytes, host to device")
    assert launches_in(upload).transfers and ends_with_upload(upload, 512)
    assert not ends_with_upload(upload, 1024) and not ends_with_upload(upload[::-1], 512)
