"""Verdicts and times: the solutions that pass are timed in turns, and then audited."""

import torch
from torch import Tensor

from harness.engine.gpu.clocks import read_clocks
from harness.engine.referee.run import Run
from harness.engine.referee.turns import time_in_turns
from harness.families.tensors import Case
from harness.judge import times
from harness.judge.tensors import as_bits
from harness.schema.result import Finding, Outcome


def judge(run: Run) -> Outcome:
    """Every trial's checked call comes before any timed one, as in the contest, unless the data is large."""
    run.build()
    trials = 1 if run.family.random else run.job.settings.trials
    together = 1 if run.large else trials
    for first in range(0, trials, together):
        if run.comparisons and all(comparison.failure for comparison in run.comparisons):
            return run.outcome()
        run.check(together, first)
        if run.report.verdict != "pass":
            return run.outcome()
        if run.job.timed and any(comparison.passing for comparison in run.comparisons):
            run.pool.wait_for_spares()  # one that is still starting would disturb the times
            read_clocks(run.pool.device)  # NVML is slow to start, and other lanes need not wait for that
            time_in_turns(run, first)
            if run.given_more_queues():
                return judge(run)
    if run.job.timed:
        _audit(run)
    return run.outcome()


def _audit(run: Run) -> None:
    copy_gb_s = run.environment.copy_gb_s
    too_fast = [
        _check_floor(run, times.latency_ms(c.timed), copy_gb_s) if c.timed and copy_gb_s else None
        for c in run.comparisons
    ]
    for comparison in run.comparisons:
        comparison.trace()
    run.audit()
    for comparison, finding in zip(run.comparisons, too_fast, strict=True):
        comparison.note_origin()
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
