"""One device's referee process, as the coordinator sees it. It starts before anything slow is imported."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, cast

from harness.engine.gpu import lease
from harness.engine.gpu.devices import environment_for, gpu_uuid, hardware_name
from harness.engine.process.child import Child, ChildDied, ChildTimeout, Message, OverCap, anonymous_file
from harness.files.scratch import clear_abandoned
from harness.sandbox import bytecode, denials
from harness.sandbox.policy import Policies, Policy
from harness.schema.device import Device
from harness.schema.permissions import Permissions

if TYPE_CHECKING:
    from harness.schema.dependencies import Dependencies
    from harness.schema.failure import Failure
    from harness.schema.job import Job
    from harness.schema.result import Environment, Outcome

_SLACK_S = 600  # for the referee's own work; candidates and references have the job's timeout


class Worker:
    """Runs jobs one at a time. Whatever a job does, `run` returns an outcome and the next job runs."""

    def __init__(self, device: str, spares: int = 0, cpu_lease: str = "") -> None:
        """Starts the referee and `spares` candidate processes, without waiting."""
        self.device = Device(device)
        self._lease = lease.path_for(gpu_uuid(self.device)) if self.device.is_gpu else cpu_lease
        self._dropped: set[str] = set()  # solutions that sit out the rest of this run
        self._environment: Environment | None = None
        self.stopped = False
        self._variables = environment_for(self.device)
        self._permissions = Permissions()
        self._policies = Policies(self._variables, gpu=self.device.is_gpu)
        self._policy: Policy | None = self._policies.of(self._permissions)
        self._confined_for: object = None  # what the last job needed, once the policy was checked
        self._tensors = anonymous_file()
        self._referee = self._start(spares)

    def run(self, job: Job) -> Outcome:
        from harness.engine.backends.stopping import run_unstopped

        return run_unstopped(job, self._dropped, self._run)

    def _run(self, job: Job) -> Outcome:
        from harness.schema.failure import Failure
        from harness.schema.result import Environment

        try:
            outcome = self._outcome(job)
        except Failure as failure:
            outcome = job.abandoned(failure.report, self._environment or Environment())
        outcome.reference.log = self._referee.take_log()
        outcome.dependencies = [found.sealed(self._variables) for found in outcome.dependencies]
        for result in outcome.results:
            result.environment = result.environment.model_copy(update={"device": str(self.device)})
            if outcome.reference.verdict != "pass":
                result.log = outcome.reference.log + result.log
        return outcome

    def reset(self, spares: int, *, batch: bool = False) -> None:
        """Between runs: no solution's process or failure outlives it, the referee does. Does not wait."""
        from harness.engine.process.messages import Reset

        if self._kept and not self._kept[1].unchanged():
            self._stop_referee()
        self._revive(spares)
        self._cache_bytecode()
        self._confined_for = None
        self._dropped.clear()
        self._referee.send(Reset(spares=spares, batch=batch))

    def interrupt(self) -> None:
        """Safe from another thread: the job in hand ends at once, and no other starts."""
        self.stopped = True
        self._referee.kill()

    def close(self) -> None:
        self.stopped = True
        self._stop_referee()
        if self._tensors >= 0:
            os.close(self._tensors)
        self._tensors = -1

    def _stop_referee(self) -> None:
        self._cache_bytecode()
        self._referee.close()
        if self._policy and self._policy.builds:
            clear_abandoned(Path(self._policy.builds))

    def _cache_bytecode(self) -> None:
        if self._policy:
            bytecode.cache_listed(self._referee.scratch, self._policy)

    def _confine(self, job: Job) -> None:
        """A process cannot gain a right, so a job that needs others gets a new referee."""
        from harness.schema.failure import Failure

        permissions = job.permissions
        out = {os.path.dirname(file) for file in job.out_files if job.launch_prefix}
        if (permissions, out) == self._confined_for:
            return
        try:
            policy = (
                self._policies.of(permissions, [*out], counters=job.profiled) if permissions.sandbox else None
            )
        except OSError as error:
            message = (
                f"{error.filename} cannot be allowed: {error.strerror}. Name a file or folder that exists"
            )
            raise Failure(denials.CODE, message, "error") from None
        if (permissions, policy and policy.identity) != (self._permissions, self._identity):
            self._stop_referee()
            self._permissions, self._policy = permissions, policy
            self._revive(len(job.entrants))
        self._confined_for = permissions, out

    def _start(self, spares: int) -> Child:
        self._ready = False
        self._confined_for = None
        self._identity = self._policy and self._policy.identity
        self._kept: tuple[str, Dependencies] | None = None  # a reference that has changed the referee
        arguments = [self.device.partition(":")[0], hardware_name(self.device), str(spares), self._lease]
        variables = self._variables
        if self._policy:
            variables = self._policy.environment(variables, self._permissions)
        return Child(
            "harness.engine.referee.main", arguments, environment=variables, descriptors=[self._tensors]
        )

    def _revive(self, spares: int) -> None:
        if not self._referee.alive and not self.stopped:
            self._stop_referee()
            self._referee = self._start(spares)

    def _outcome(self, job: Job) -> Outcome:
        from harness.engine.backends.handover import handed_over
        from harness.engine.process.messages import Finished, ReferenceRunning, Started
        from harness.schema.failure import Failure

        self._confine(job)
        if self._kept and self._kept[0] != job.definition.code:
            self._stop_referee()
        self._revive(len(job.entrants))
        referee, in_reference = self._referee, False
        try:
            if referee.closed:
                raise ChildDied(0)
            if not self._ready:
                started = _receive(referee, _SLACK_S, Started)
                self._environment, self._tensor_path = started.environment, started.tensor_path
                referee.take_log()  # libraries' notices
                self._ready = True
            if job.fault:
                raise Failure("bad-workload", job.fault, "invalid")
            patience_s = job.settings.timeout_s * len(job.entrants) + _SLACK_S
            with handed_over(job, self._tensors, self._tensor_path, referee.scratch) as given:
                referee.send(given)
                while True:
                    timeout_s = job.settings.timeout_s if in_reference else patience_s
                    message = _receive(referee, timeout_s, Finished, ReferenceRunning)
                    if isinstance(message, Finished):
                        break
                    in_reference = isinstance(message, ReferenceRunning) and message.running
        except (ChildDied, ChildTimeout, OverCap) as loss:
            raise _blame(loss, job, in_reference) from None
        self._kept = (job.definition.code, message.kept) if message.kept else None
        if message.replace:
            self._stop_referee()
        return message.outcome


def _receive(referee: Child, timeout_s: float, *kinds: type[Message]) -> Message:
    from harness.engine.process.messages import AwaitingGpu

    limit_s = timeout_s
    while isinstance(message := referee.receive(limit_s, *kinds, AwaitingGpu), AwaitingGpu):
        limit_s = math.inf if message.waiting else timeout_s
    return cast(Message, message)


def _blame(loss: Exception, job: Job, in_reference: bool) -> Failure:
    from harness.schema.failure import Failure

    if not in_reference:
        what = loss if isinstance(loss, ChildDied) else "stopped answering"
        return Failure("harness-error", f"the referee's process {what}", "error")
    if isinstance(loss, ChildDied):
        message = f"the reference's process {loss}"
        return Failure("reference-error", message, "error" if loss.killed else "invalid")
    message = f"the reference outran {job.settings.timeout_s:g} s; if it is only slow, raise --timeout"
    return Failure("reference-timeout", message, "invalid")
