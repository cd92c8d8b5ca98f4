"""A workload far too large for the interpreter is declined from its sizes alone."""

import pytest

import toys
from harness.dataset.load import open_dataset
from harness.engine.referee import oversize
from harness.schema.contest import MOE
from toys import codes

KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def double(x, y):
    {body}

def run(x):
    y = torch.empty_like(x)
    double[(1,)](x, y)
    return y
"""
COPY = "tl.store(y, tl.load(x))"
TOY = toys.doubling("def run(x):\n    raise RuntimeError('the reference ran')")
on_a_cpu = pytest.mark.skipif(toys.DEVICE != "cpu", reason="only a CPU interprets")


def job(source, rows, definition=TOY, **settings):
    return toys.job(definition, toys.workload(n=rows), toys.solution(source, definition), **settings)


def declined(job):
    return oversize.too_large(job, job.solutions[0])


@on_a_cpu
@pytest.mark.parametrize("task", ["judge", "harness.commands.debug.tasks:diagnose", "instrument"])
def test_terabytes_are_never_drawn(worker, task):
    huge = job(KERNEL.format(body=COPY), 2**40)
    (result,) = worker.run(huge.model_copy(update={"task": task})).results
    assert (result.verdict, result.official, codes(result)) == ("error", None, ["needs-gpu"])


@on_a_cpu
def test_a_broken_build_still_fails(worker):
    (result,) = worker.run(job(KERNEL.format(body=COPY) + "\n1 / 0", 2**40)).results
    assert (result.verdict, codes(result)) == ("fail", ["build-error"])


@on_a_cpu
def test_compile_for_still_gives_resources(worker):
    large = job(KERNEL.format(body=COPY), 1)
    large.workload.axes["n"] = (257 << 20) // oversize.tensor_bytes(TOY, large.workload)
    (result,) = worker.run(large.model_copy(update={"compile_for": ["sm_90"]})).results
    assert (result.verdict, codes(result)) == ("error", ["needs-gpu"])
    assert [(kernel.kernel, kernel.target) for kernel in result.compiled] == [("double", "sm_90")]


def test_it_takes_a_kernel_and_a_longer_timeout_lifts_it():
    source = KERNEL.format(body=COPY)
    assert not declined(job("import triton\nrun = lambda x: x * 2", 2**30))
    assert not declined(job(source, 1000, timeout_s=0.001))
    rows = 2**21  # 1 GiB in all
    assert [bool(declined(job(source, rows, timeout_s=s))) for s in (300, 1199, 1200)] == [True, True, False]


def test_of_the_contests_workloads_only_the_moes_are_declined(real_records):
    source, pairs = KERNEL.format(body=COPY), open_dataset(str(real_records / "contest-march")).select()
    verdicts = {(d.name == MOE, bool(declined(toys.job(d, w, toys.solution(source, d))))) for d, w in pairs}
    assert verdicts == {(True, True), (False, False)}
