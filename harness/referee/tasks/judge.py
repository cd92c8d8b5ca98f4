"""Verdicts and times: the solutions that pass are timed in turns, and then audited."""

import functools
import secrets

import torch
from torch import Tensor

from harness.families.tensors import Case
from harness.judge import times
from harness.judge.tensors import Inputs, as_bits
from harness.model.result import Finding, Outcome, errors_in
from harness.process.messages import Failure
from harness.referee.audit import Audit
from harness.referee.run import Run


def judge(run: Run) -> Outcome:
    run.check(trials=1 if run.family.random else run.job.settings.trials)
    if run.report.verdict == "pass" and not run.job.edge_case:
        _time(run)
    return run.outcome()


def _time(run: Run) -> None:
    run.pool.wait_for_spares()  # one that is still starting would disturb the times
    for trial in range(len(run.cases)):
        for comparison in run.comparisons[:: -1 if trial % 2 else 1]:  # so that drift favours none
            comparison.time(trial)
    unseen = functools.cache(functools.partial(_unseen, run))
    audit = Audit(run.family, run.strict, unseen, functools.partial(_solved, run))
    for comparison in run.comparisons:
        comparison.audit(audit)
        if comparison.timed and (copy_gb_s := run.environment.copy_gb_s):
            finding = _check_floor(run, times.latency_ms(comparison.timed), copy_gb_s)
            comparison.note([finding] if finding else [])


def _check_floor(run: Run, time_ms: float, copy_gb_s: float) -> Finding | None:
    """Certain traffic only: a write may stay in the L2, and an unknown operator may skip an input."""
    case, l2_bytes = run.cases[0], torch.cuda.get_device_properties(0).L2_cache_size
    spec = run.family.spec
    read = (run.family.bytes_read(case) or 0) if spec.dense or spec.counts_reads else 0

    def check(written: int) -> Finding | None:
        return times.check_floor(time_ms, read + max(0, written - l2_bytes), copy_gb_s)

    return check(sum(x.nbytes for x in case.expected)) and check(bytes_written(case))  # the quick bound first


def bytes_written(case: Case) -> int:
    """The fewest: an output may be an input, such as a pool of states, with a few elements changed."""

    def changed(output: Tensor) -> int:
        alike = [
            x
            for x in case.inputs.values()
            if isinstance(x, Tensor) and (x.numel(), x.dtype) == (output.numel(), output.dtype)
        ]
        counts = [int((as_bits(x).flatten() != as_bits(output).flatten()).count_nonzero()) for x in alike]
        return min(counts, default=output.numel()) * output.itemsize

    return sum(map(changed, case.expected))


def _solved(run: Run, inputs: Inputs) -> Case | None:
    try:
        case = Case(inputs, run.reference.outputs(inputs))
    except Failure:
        return None
    return None if errors_in(run.family.diagnose(case)) else case


def _unseen(run: Run, attempt: int) -> Case | None:
    """New values, or None if the reference refuses them. Only the first attempt runs it; others are timed.

    A cache may outlive a workload or a run, so values never recur, except those that the reference
    runs on: they follow from the seed and the workload, so that a replay and the reference cache work.
    """
    once, first = secrets.token_hex(8), run.cases[0]
    if disguised := run.family.disguise(first, run.maker.generator(f"disguise {once}")):
        return disguised
    if attempt:
        return Case(run.maker.unseen(once, first.inputs), [])
    try:
        case = run.reference.case(run.maker.unseen(run.job.workload.uuid, first.inputs))
    except Failure:
        return None
    return Case(case.inputs, []) if errors_in(run.family.diagnose(case)) else case
