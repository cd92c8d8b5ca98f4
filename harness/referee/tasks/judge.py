"""Verdicts and times: the solutions that pass are timed in turns, and then audited."""

import functools
import secrets

import torch

from harness.families.tensors import Case
from harness.judge import times
from harness.model.result import Outcome, errors_in
from harness.process.messages import Failure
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
    for comparison in run.comparisons:
        comparison.audit(unseen)
        if comparison.timed and (copy_gb_s := run.environment.copy_gb_s):
            finding = times.check_floor(times.latency_ms(comparison.timed), _cold_bytes(run), copy_gb_s)
            comparison.note([finding] if finding else [])


def _cold_bytes(run: Run) -> int:
    """Certain traffic only: a write may stay in the L2, and an unknown operator may skip an input."""
    spec = run.family.spec
    read = run.family.bytes_read(run.cases[0]) if spec.dense or spec.counts_reads else 0
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return (read or 0) + max(0, sum(x.nbytes for x in run.cases[0].expected) - l2_bytes)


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
