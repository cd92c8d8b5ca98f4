"""One job from start to end: the reference first, then each solution, with their timed calls interleaved."""

import functools
import importlib.metadata
import secrets
from collections.abc import Callable
from contextlib import suppress

import torch

from harness import __version__
from harness.families.tensors import Case, Family, family_of
from harness.gpu import timing
from harness.gpu.devices import hardware_name
from harness.judge import statistics, times
from harness.model.job import Job
from harness.model.result import Environment, Finding, Outcome, ReferenceReport, TokenStatistics, errors_in
from harness.process.child import ChildDied, ChildTimeout
from harness.process.health import share_memory
from harness.referee.bout import Bout
from harness.referee.inputs import InputMaker
from harness.referee.proxy import Proxy
from harness.referee.reference import Reference, ReferenceFault
from harness.referee.roster import Roster
from harness.referee.verdict import result_of

_LIBRARIES = ("triton", "tilelang", "apache-tvm-ffi", "nvidia-cutlass-dsl", "flashinfer-python", "fla-core")


class Referee:
    def __init__(self, roster: Roster, device: str, announce: Callable[[bool], None]) -> None:
        self._roster = roster
        self._device = device
        self._announce = announce
        self._fail_afresh: set[str] = set()  # the keys of solutions that have failed in a new process
        self.environment = _environment(device)

    def run(self, job: Job) -> Outcome:
        keys = _keys(job)
        # Asked for first, so that they start while the reference runs.
        proxies = [self._proxy(job, key) for key in keys]
        family = family_of(job.definition, job.settings)
        reference = Reference(job, family, self.environment, self._announce)
        maker = InputMaker(job, family, self._device)
        trials = 1 if job.task == "describe" or family.random else job.settings.trials
        try:
            cases = [reference.case(maker.trial(trial)) for trial in range(trials if maker.varies else 1)]
            report = reference.judge(cases)
            reference_ms = reference.latency_ms(cases[0].inputs) if job.time_reference else None
        except ReferenceFault as fault:
            verdict = ReferenceReport(
                verdict="error" if fault.environment else "invalid", findings=[fault.finding]
            )
            return job.abandoned(verdict, self.environment)
        cases = cases if maker.varies else cases * trials
        share_memory(self._device)

        bouts = [Bout(job, s, family, cases, proxy) for s, proxy in zip(job.entrants, proxies, strict=True)]
        for index, key in enumerate(keys):
            warm = bouts[index].proxy.process.built
            bouts[index].check()
            if report.verdict == "pass" and bouts[index].at_fault and key not in self._fail_afresh:
                bouts[index] = self._confirmed(bouts[index], key, family, cases, warm=warm)
        if report.verdict == "pass" and job.task == "judge" and not job.edge_case:
            unseen = functools.cache(functools.partial(_unseen, job, family, reference, maker, cases[0]))
            self._time(bouts, family, cases, unseen)
        read = family.bytes_read(cases[0]) if report.verdict == "pass" else None
        moved = None if read is None else read + sum(x.nbytes for x in cases[0].expected)
        outcome = Outcome(
            reference=report, results=[result_of(b, report, self.environment, moved) for b in bouts]
        )
        for result in outcome.results:
            result.reference_latency_ms = reference_ms
        if job.task == "describe":
            report.statistics = _statistics(job, family, cases[0], None)
            outcome.statistics = {b.solution.name: _statistics(job, family, cases[0], b) for b in bouts}
        for bout, key in zip(bouts, keys, strict=True):
            bout.release()
            if job.fresh_process:
                self._roster.retire(key)
        return outcome

    def _proxy(self, job: Job, key: str) -> Proxy:
        if job.fresh_process and self._roster.process_for(key, job.launch_prefix).built:
            self._roster.retire(key)
        return Proxy(self._roster.process_for(key, job.launch_prefix), self._device, job.settings.timeout_s)

    def _confirmed(self, failed: Bout, key: str, family: Family, cases: list[Case], *, warm: bool) -> Bout:
        """The contest starts a process per workload, so see whether a warm one's failure recurs in a new one.

        Once a failure has, that solution is not asked again: a wrong kernel's sweep stays quick.
        """
        if warm:
            self._roster.retire(key)
            again = Bout(failed.job, failed.solution, family, cases, self._proxy(failed.job, key))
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
            again.release()
        self._fail_afresh.add(key)
        return failed

    def _time(
        self, bouts: list[Bout], family: Family, cases: list[Case], unseen: Callable[[int], Case | None]
    ) -> None:
        for spare in self._roster.spares:  # one that is still starting would disturb the times
            with suppress(ChildDied, ChildTimeout):
                spare.wait_until_ready()
        for trial in range(len(cases)):
            for bout in bouts[:: -1 if trial % 2 else 1]:
                bout.time(trial)
        for bout in bouts:
            bout.audit(unseen)
            if bout.timed and self.environment.copy_gb_s:
                cold = self._cold_bytes(family, cases[0])
                finding = times.check_floor(times.latency_ms(bout.timed), cold, self.environment.copy_gb_s)
                bout.note([finding] if finding else [])

    def _cold_bytes(self, family: Family, case: Case) -> int:
        """Certain traffic only: a write may stay in the L2, and an unknown operator may skip an input."""
        read = family.bytes_read(case) if family.spec.dense else 0
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        return (read or 0) + max(0, sum(x.nbytes for x in case.expected) - l2_bytes)


def _keys(job: Job) -> list[str]:
    """A process per entrant, even where two are the same solution."""
    digests = [f"{job.definition.digest} {solution.digest} {job.launch_prefix}" for solution in job.entrants]
    return [f"{digest} {digests[:index].count(digest)}" for index, digest in enumerate(digests)]


def _unseen(
    job: Job, family: Family, reference: Reference, maker: InputMaker, first: Case, attempt: int
) -> Case | None:
    """New values, or None if the reference refuses them. Only the first attempt runs it; others are timed.

    A cache may outlive a workload or a run, so values never recur, except those that the reference
    runs on: they follow from the seed and the workload, so that a replay and the reference cache work.
    """
    once = secrets.token_hex(8)
    if disguised := family.disguise(first, maker.generator(f"disguise {once}")):
        return disguised
    if attempt:
        return Case(maker.unseen(once, first.inputs), [])
    try:
        case = reference.case(maker.unseen(job.workload.uuid, first.inputs))
    except ReferenceFault:
        return None
    return Case(case.inputs, []) if errors_in(family.diagnose(case)) else case


def _statistics(job: Job, family: Family, case: Case, bout: Bout | None) -> list[TokenStatistics]:
    """Of the reference, or of a solution up to its first output of the wrong shape."""
    described = []
    for layout, output, expected in zip(
        family.layouts, bout.outputs if bout else case.expected, case.expected, strict=False
    ):
        if output.shape != expected.shape or output.is_meta:
            break
        described.append(
            statistics.describe(layout, output, expected if bout else None, per_head=job.per_head)
        )
    return described


def _environment(device: str) -> Environment:
    libs = {"harness": __version__, "torch": str(torch.__version__)}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            libs[name] = importlib.metadata.version(name)
    if device == "cpu":
        return Environment(device=device, hardware=hardware_name(device), libs=libs)
    libs["cuda"] = str(torch.version.cuda)
    copy_gb_s = timing.copy_bandwidth_gb_s()
    torch.cuda.empty_cache()
    return Environment(device=device, hardware=torch.cuda.get_device_name(), libs=libs, copy_gb_s=copy_gb_s)
