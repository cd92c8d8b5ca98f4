"""What every task starts with: the reference is judged first, then each solution's outputs."""

import shutil
from collections.abc import Callable

from harness.families.tensors import family_of
from harness.model.job import Job
from harness.model.result import Environment, Finding, Outcome, errors_in
from harness.process.health import share_memory
from harness.process.messages import Failure
from harness.referee.comparison import Comparison
from harness.referee.inputs import InputMaker
from harness.referee.pool import ProcessPool
from harness.referee.proxy import Proxy
from harness.referee.reference import Reference
from harness.referee.rounding import StrictJudge
from harness.referee.verdict import result_of


class Run:
    """One job in the referee."""

    def __init__(
        self, job: Job, pool: ProcessPool, environment: Environment, announce: Callable[[bool], None]
    ) -> None:
        self.job = job
        self.pool = pool
        self.environment = environment
        # A process per entrant, even where two are the same solution.
        digests = [f"{job.definition.digest} {s.digest} {job.launch_prefix}" for s in job.entrants]
        self._keys = [f"{digest} {digests[:index].count(digest)}" for index, digest in enumerate(digests)]
        self._proxies = [self._proxy(key) for key in self._keys]  # they start while the reference runs
        self.family = family_of(job.definition, job.settings)
        self.reference = Reference(job, self.family, environment, announce)
        self.maker = InputMaker(job, self.family, pool.device, self.reference.custom_inputs)
        self.strict = StrictJudge(self.family, self.reference, self.maker.generator)
        self.comparisons: list[Comparison] = []

    def check(self, trials: int) -> None:
        """Sets `cases`, `report` and `comparisons`. Raises Failure if the reference gives no outputs."""
        job, reference, varies = self.job, self.reference, self.maker.varies
        cases = [reference.case(self.maker.trial(trial)) for trial in range(trials if varies else 1)]
        self.report = reference.judge(cases)
        self._reference_ms = reference.latency_ms(cases[0].inputs) if job.time_reference else None
        self.cases = cases if varies else cases * trials
        share_memory(self.pool.device)
        for solution, key, proxy in zip(job.entrants, self._keys, self._proxies, strict=True):
            warm = proxy.process.built
            comparison = Comparison(job, solution, self.family, self.strict, self.cases, proxy)
            comparison.check()
            if self.report.verdict == "pass" and comparison.at_fault and key not in self.pool.fail_afresh:
                comparison = self._confirmed(comparison, key, warm=warm)
            self.comparisons.append(comparison)

    def outcome(self) -> Outcome:
        read = self.family.bytes_read(self.cases[0]) if self.report.verdict == "pass" else None
        moved = None if read is None else read + sum(x.nbytes for x in self.cases[0].expected)
        results = [result_of(c, self.report, self.environment, moved) for c in self.comparisons]
        for result in results:
            result.reference_latency_ms = self._reference_ms
        return Outcome(reference=self.report, results=results)

    def release(self) -> None:
        for comparison, key in zip(self.comparisons, self._keys, strict=True):
            comparison.proxy.release()
            if self.job.fresh_process:
                self.pool.retire(key)

    def _proxy(self, key: str) -> Proxy:
        prefix = self.job.launch_prefix
        if prefix and not shutil.which(prefix[0]):
            raise Failure(
                "missing-tool", f"`{prefix[0]}` was not found; install it, or add it to PATH", "error"
            )
        process = self.pool.process_for(key, prefix, fresh=self.job.fresh_process)
        return Proxy(process, self.pool.device, self.job.settings.timeout_s)

    def _confirmed(self, failed: Comparison, key: str, *, warm: bool) -> Comparison:
        """The contest starts a process per workload, so see whether a warm one's failure recurs in a new one.

        Once a failure has, that solution is not asked again: a wrong kernel's sweep stays quick.
        """
        if warm:
            self.pool.retire(key)
            again = Comparison(
                self.job, failed.solution, self.family, self.strict, self.cases, self._proxy(key)
            )
            again.check()
            if again.passing:
                message = (
                    "right in a new process, as the contest runs it, but not after other workloads, so it "
                    "keeps state between them or has a race; --fresh-process tells which. It failed with: "
                    + errors_in(failed.strict.findings)[0].message
                )
                again.note([Finding(code="stale-state", message=message)])
                again.proxy.log = failed.proxy.log + again.proxy.log
                return again
            again.proxy.release()
        self.pool.fail_afresh.add(key)
        return failed
