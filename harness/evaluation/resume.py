"""Which stored results can stand for a job."""

import logging
from collections.abc import Iterator, Sequence

from harness.contest.summary import attach_baseline
from harness.model.job import Job
from harness.model.result import Outcome, ReferenceReport, Result
from harness.store import Store

# Their remedies, --timeout, --fresh-process and a free GPU, are no part of a result's key.
_WORTH_ANOTHER_TRY = ("timeout", "reference-timeout", "stale-state", "out-of-memory")


def stored_outcomes(jobs: Sequence[Job], hardware: str | None) -> Iterator[tuple[Job, Outcome]]:
    """A job is redone whole, so that a candidate and its baseline are always timed together."""
    with Store.open(create=False) as store:
        for job in jobs:
            if job.compile_for or job.fault or hardware is None:
                continue
            found = [store.find(job.digests(s), hardware, s.name, job.workload.uuid) for s in job.entrants]
            results = [result for result in found if result and _is_settled(job, result)]
            if len(results) == len(found) and _ran_together(job, results):
                for solution, result in zip(job.entrants, results, strict=True):
                    result.role = "baseline" if solution is job.baseline else "candidate"
                attach_baseline(results)
                valid = all(result.verdict != "invalid" for result in results)
                reference = ReferenceReport(verdict="pass" if valid else "invalid")
                yield job, Outcome(reference=reference, results=results)
        for problem in store.problems:
            logging.getLogger("harness").warning(f"{problem.path}: {problem.message}; it is run again")


def _is_settled(job: Job, result: Result) -> bool:
    """Whether running it again could add nothing."""
    if result.verdict == "error" or any(finding.code in _WORTH_ANOTHER_TRY for finding in result.findings):
        return False
    return bool(result.reference_latency_ms) or not job.time_reference


def _ran_together(job: Job, results: Sequence[Result]) -> bool:
    """Whether the candidates were timed beside this very result of the baseline, which comes last."""
    last = results[-1] if job.baseline else None
    return not last or all(
        (result.baseline, result.baseline_latency_ms) == (last.solution, last.latency_ms)
        for result in results[:-1]
    )
