"""What every task starts with: solutions are built, the reference is judged, then each solution's outputs."""

import functools
import secrets
import shutil
from collections.abc import Callable

from torch import Tensor

from harness.dataset.sizes import tensor_bytes
from harness.engine.referee.inputs import InputMaker
from harness.engine.referee.judging import Judging
from harness.engine.referee.oversize import too_large
from harness.engine.referee.pool import ProcessPool
from harness.engine.referee.proxy import Proxy
from harness.engine.referee.reference import Reference
from harness.engine.referee.rounding import StrictJudge
from harness.engine.referee.unseen import Unseen
from harness.engine.referee.verdict import Work, result_of
from harness.engine.referee.weights import with_other_weights
from harness.families.tensors import Case, family_of
from harness.judge.tensors import copied
from harness.schema.failure import Failure
from harness.schema.job import Job
from harness.schema.result import Environment, Finding, Outcome, ReferenceReport, errors_in
from harness.schema.solution import Solution

_LARGE_ON_HOST_BYTES = 32 << 20
_LARGE_SHARE_OF_GPU = 1 / 24
_SEED_BITS = 53  # as many as any reader of JSON keeps
_WITNESS = "witness"  # the key of a process that serves one call

_REFERENCES_MS: dict[tuple[str, ...], float | None] = {}


class Run:
    """One job in the referee."""

    def __init__(
        self, job: Job, pool: ProcessPool, environment: Environment, announce: Callable[[bool], None]
    ) -> None:
        self.job = job
        self.pool = pool
        self.environment = environment
        # A process per entrant, even where two are the same solution.
        digests = [
            f"{job.definition.digest} {s.digest} {job.prefix_of(n)}" for n, s in enumerate(job.entrants)
        ]
        self._keys = [f"{digest} {digests[:index].count(digest)}" for index, digest in enumerate(digests)]
        if not job.launch_prefix:
            pool.make_room(self._keys, watched=job.task == "judge" and job.timed and not job.fresh_process)
        self.proxies = [self._proxy(key) for key in self._keys]  # they start while inputs are read
        self.family = family_of(job.definition, job.settings)
        self.reference = Reference(job, self.family, environment, announce)
        self.family.call_check = self.reference.call_check
        self.maker = InputMaker(job, self.family, pool.device, self.reference.custom_inputs)
        self.strict = StrictJudge(self.family, self.reference, self.maker.generator)
        self.comparisons: list[Judging] = []
        self.cases: list[Case] = []
        self.report = ReferenceReport(verdict="pass")  # until it has run
        self._warm = [proxy.process.built for proxy in self.proxies]
        self._reference_ms: float | None = None
        self._work = Work()

    @property
    def large(self) -> bool:
        """Whether memory is better spent on one trial at a time."""
        size = tensor_bytes(self.job.definition, self.job.workload)
        return size > (_LARGE_SHARE_OF_GPU * self.pool.device.memory_bytes or _LARGE_ON_HOST_BYTES)

    def build(self) -> None:
        """Sets `comparisons`. It comes first, since a reference can take much longer than a failed build."""
        if not self.comparisons:
            self.comparisons = list(map(self._built, self.job.entrants, self.proxies))

    def check(self, trials: int, first_trial: int = 0) -> None:
        """Sets `cases` and `report`. Raises Failure if the reference gives no outputs.

        It may be called again for later trials, which replace the earlier ones.
        """
        self.build()
        if first_trial:
            for comparison in self.comparisons:
                comparison.forget_cases()
        self._solve(trials, first_trial)
        self.pool.device.release_memory()
        for index, (comparison, key) in enumerate(zip(self.comparisons, self._keys, strict=True)):
            comparison.check(self.cases, first_trial)
            if self.report.verdict == "pass" and comparison.at_fault and key not in self.pool.fail_afresh:
                self.comparisons[index] = self._confirmed(comparison, key, warm=self._warm[index])
                self._warm[index] = False

    def _solve(self, trials: int, first_trial: int) -> None:
        reference = self.reference
        if self.maker.varies:
            self.cases = []  # before the next are made
            self.cases = [reference.case(self.maker.trial(first_trial + trial)) for trial in range(trials)]
        else:
            self.cases = (self.cases[:1] or [reference.case(self.maker.trial(0))]) * trials
        first = self.cases[0]
        if not first_trial:
            self.report = reference.judge(self.cases if self.maker.varies else [first])
            self._reference_ms = self._time_reference(first) if self.job.time_reference else None
            if self.report.verdict == "pass":
                read = self.family.bytes_read(first)
                moved = None if read is None else read + sum(x.nbytes for x in first.expected)
                self._work = Work(moved, self.family.arithmetic(first))
        elif self.maker.varies:
            self.report = reference.judge(self.cases, self.report)

    def _time_reference(self, case: Case) -> float | None:
        """A server is asked for it with every solution, and a reference may take seconds."""
        job = self.job
        key = job.definition.digest, job.workload_digest, job.settings.digest
        if key not in _REFERENCES_MS or not (self.report.stands_alone and job.use_cache):
            _REFERENCES_MS[key] = self.reference.latency_ms(case.inputs)
        return _REFERENCES_MS[key]

    def _built(self, solution: Solution, proxy: Proxy) -> Judging:
        comparison = Judging(self.job, solution, self.family, self.strict, proxy)
        comparison.build()
        if (
            self.pool.device.interprets
            and not comparison.failure
            and (failure := too_large(self.job, solution))
        ):
            previewed = self.job.compile_for and self.job.task != "build"
            comparison.decline(failure, self.maker.trial(0) if previewed else None)
        return comparison

    def given_more_queues(self) -> bool:
        """Whether a solution that one queue may have slowed got a new process. All must then begin again."""
        if not any(comparison.cramped for comparison in self.comparisons):
            return False
        for index, (comparison, key) in enumerate(zip(self.comparisons, self._keys, strict=True)):
            if comparison.cramped:
                self.pool.retire(key)
                self.comparisons[index] = self._built(comparison.solution, self._proxy(key))
                self._warm[index] = False
            else:
                comparison.timed, comparison.proxy.left_s = [], self.job.settings.timeout_s
                comparison.forget_cases()
        return True

    def _drop_allowed_views(self) -> None:
        """A solution may return a view of an input where the reference does."""
        aliased = {
            f.output for c in self.comparisons for f in c.strict.findings if f.code == "aliased-output"
        }
        if not aliased:
            return
        given = copied(self.cases[0].inputs)
        memory = {x.untyped_storage().data_ptr() for x in given.values() if isinstance(x, Tensor)}
        returned = self.reference.returned(given)
        values = returned if isinstance(returned, tuple | list) else [returned]
        views = {
            ("aliased-output", name)
            for name, x in zip(self.job.definition.outputs, values, strict=True)
            if isinstance(x, Tensor) and x.untyped_storage().data_ptr() in memory
        }
        for strict in (comparison.strict for comparison in self.comparisons):
            strict.findings = [f for f in strict.findings if (f.code, f.output) not in views]

    def audit(self) -> None:
        """An earlier audit's inputs may be known by now, so a solution that passes them gets new ones too."""
        if not any(comparison.passing for comparison in self.comparisons):
            return
        for seed in (self.job.audit_seed, secrets.randbits(_SEED_BITS)):
            if seed is not None:
                unseen = Unseen(
                    self.cases[0], self.family, self.maker, self.reference, seed, large=self.large
                )
                for comparison in self.comparisons:
                    comparison.audit(unseen, functools.partial(self._afresh, comparison.solution))
                generator = self.maker.generator(f"weights {seed}")
                if case := with_other_weights(self.cases[0], self.family, self.reference, generator):
                    for comparison in self.comparisons:
                        comparison.audit_weights(case, seed)

    def _afresh(self, solution: Solution, case: Case) -> list[Tensor]:
        """Its outputs from a process that has seen nothing else; none if it fails there."""
        process = self.pool.process_for(_WITNESS, self.job.launch_prefix, fresh=True)
        try:
            witness = self._built(solution, Proxy(process, self.pool.device, self.job.settings.timeout_s))
            return [] if witness.failure else witness.call(case)
        except Failure:
            return []
        finally:
            self.pool.retire(_WITNESS)

    def outcome(self) -> Outcome:
        self._drop_allowed_views()
        results = [result_of(c, self.report, self.environment, self._work) for c in self.comparisons]
        for result in results:
            result.reference_latency_ms = self._reference_ms
        dependencies = [self.reference.dependencies() | c.proxy.dependencies for c in self.comparisons]
        return Outcome(reference=self.report, results=results, dependencies=dependencies)

    def release(self) -> None:
        for comparison, key in zip(self.comparisons, self._keys, strict=False):  # a task may compare none
            comparison.proxy.release()
            if self.job.fresh_process:
                self.pool.retire(key)

    def _proxy(self, key: str) -> Proxy:
        prefix = self.job.prefix_of(self._keys.index(key))
        if prefix and not shutil.which(prefix[0]):
            raise Failure(
                "missing-tool", f"`{prefix[0]}` was not found; install it, or add it to PATH", "error"
            )
        process = self.pool.process_for(key, prefix, fresh=self.job.fresh_process)
        return Proxy(process, self.pool.device, self.job.settings.timeout_s)

    def _confirmed(self, failed: Judging, key: str, *, warm: bool) -> Judging:
        """The contest starts a process per workload, so see whether a warm one's failure recurs in a new one.

        Once a failure has, that solution is not asked again: a wrong kernel's sweep stays quick.
        """
        if warm:
            self.pool.retire(key)
            again = self._built(failed.solution, self._proxy(key))
            again.check(self.cases)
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
