"""One device's referee process, as the coordinator sees it. It starts before anything slow is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING

from harness.engine.gpu.devices import environment_for, hardware_name
from harness.engine.process.child import Child, ChildDied, ChildTimeout
from harness.schema.device import Device

if TYPE_CHECKING:
    from harness.schema.dependencies import Dependencies
    from harness.schema.failure import Failure
    from harness.schema.job import Job
    from harness.schema.result import Environment, Outcome

_SLACK_S = 600  # for the referee's own work; candidates and references have the job's timeout


class Worker:
    """Runs jobs one at a time. Whatever a job does, `run` returns an outcome and the next job runs."""

    def __init__(self, device: str, spares: int = 0) -> None:
        """Starts the referee and `spares` candidate processes, without waiting."""
        self.device = Device(device)
        self._environment: Environment | None = None
        self._stopped = False
        self._variables = environment_for(self.device)
        self._referee = self._start(spares)

    def run(self, job: Job) -> Outcome:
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

    def reset(self, spares: int) -> None:
        """Between runs: no solution's process or failure outlives it, the referee does. Does not wait."""
        from harness.engine.process.messages import Reset

        if self._kept and not self._kept[1].unchanged():
            self._referee.close()
        self._revive(spares)
        self._referee.send(Reset(spares=spares))

    def interrupt(self) -> None:
        """Safe from another thread: the job in hand ends at once, and no other starts."""
        self._stopped = True
        self._referee.kill()

    def close(self) -> None:
        self._stopped = True
        self._referee.close()

    def _start(self, spares: int) -> Child:
        self._ready = False
        self._kept: tuple[str, Dependencies] | None = None  # a reference that has changed the referee
        arguments = [self.device.partition(":")[0], hardware_name(self.device), str(spares)]
        return Child("harness.engine.referee.main", arguments, environment=self._variables)

    def _revive(self, spares: int) -> None:
        if not self._referee.alive and not self._stopped:
            self._referee.close()
            self._referee = self._start(spares)

    def _outcome(self, job: Job) -> Outcome:
        from harness.engine.process.messages import Finished, ReferenceRunning, Started
        from harness.schema.failure import Failure

        if self._kept and self._kept[0] != job.definition.reference:
            self._referee.close()
        self._revive(len(job.entrants))
        referee, in_reference = self._referee, False
        try:
            if referee.closed:
                raise ChildDied(0)
            if not self._ready:
                self._environment = referee.receive(_SLACK_S, Started).environment
                referee.take_log()  # libraries' notices
                self._ready = True
            if job.fault:
                raise Failure("bad-workload", job.fault, "invalid")
            referee.send(job)
            patience_s = job.settings.timeout_s * len(job.entrants) + _SLACK_S
            while True:
                timeout_s = job.settings.timeout_s if in_reference else patience_s
                match referee.receive(timeout_s, Finished, ReferenceRunning):
                    case ReferenceRunning(running=running):
                        in_reference = running
                    case Finished(outcome=outcome, replace=replace, kept=kept):
                        self._kept = (job.definition.reference, kept) if kept else None
                        if replace:
                            referee.close()
                        return outcome
        except (ChildDied, ChildTimeout) as loss:
            raise _blame(loss, job, in_reference) from None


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
