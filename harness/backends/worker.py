"""One device's referee process, as the coordinator sees it."""

from harness.backends.head_start import start_referee
from harness.model.job import MOST_ENTRANTS, Job
from harness.model.result import Environment, Finding, Outcome, ReferenceReport
from harness.process.child import Child, ChildDied, ChildTimeout

_SLACK_S = 600  # for the referee's own work; candidates and references have the job's timeout


class Worker:
    """Runs jobs one at a time. Whatever a job does, `run` returns an outcome and the next job runs."""

    def __init__(self, device: str, spares: int = 0, referee: Child | None = None) -> None:
        """Starts the referee, unless given one, and `spares` candidate processes, without waiting."""
        self.device = device
        self._environment: Environment | None = None
        self._stopped = False
        self._referee = self._start(spares, referee)

    def run(self, job: Job) -> Outcome:
        outcome = self._outcome(job)
        outcome.reference.log = self._referee.take_log()
        for result in outcome.results:
            result.environment = result.environment.model_copy(update={"device": self.device})
            if outcome.reference.verdict != "pass":
                result.log = outcome.reference.log + result.log
        return outcome

    def interrupt(self) -> None:
        """Safe from another thread: the job in hand ends at once, and no other starts."""
        self._stopped = True
        self._referee.kill()

    def close(self) -> None:
        self._stopped = True
        self._referee.close()

    def _start(self, spares: int, referee: Child | None = None) -> Child:
        self._ready = False
        spares = min(spares, MOST_ENTRANTS)
        referee = referee or start_referee(self.device, spares)
        referee.send({"spares": spares, "most": MOST_ENTRANTS})
        return referee

    def _outcome(self, job: Job) -> Outcome:
        if self._referee.closed and not self._stopped:
            self._referee = self._start(len(job.entrants))
        in_reference = False
        try:
            if self._referee.closed:
                raise ChildDied(0)
            if not self._ready:
                self._environment = Environment(**self._referee.receive(_SLACK_S)["environment"])
                self._referee.take_log()  # libraries' notices
                self._ready = True
            if job.fault:
                return self._abandon(job, "bad-workload", job.fault, workload_at_fault=True)
            self._referee.send({"job": job.model_dump_json()})
            while True:
                patience_s = job.settings.timeout_s * len(job.entrants) + _SLACK_S
                message = self._referee.receive(job.settings.timeout_s if in_reference else patience_s)
                if "outcome" in message:
                    break
                in_reference = message["reference_running"]
        except (ChildDied, ChildTimeout) as loss:
            return self._lost(job, loss, in_reference)
        if message["replace"]:
            self._referee.close()
        return Outcome.model_validate_json(message["outcome"])

    def _lost(self, job: Job, loss: Exception, in_reference: bool) -> Outcome:
        if not in_reference:
            what = loss if isinstance(loss, ChildDied) else "stopped answering"
            return self._abandon(
                job, "harness-error", f"the referee's process {what}", workload_at_fault=False
            )
        if isinstance(loss, ChildDied):
            message = f"the reference's process {loss}"
            return self._abandon(job, "reference-error", message, workload_at_fault=not loss.killed)
        message = f"the reference outran {job.settings.timeout_s:g} s; if it is only slow, raise --timeout"
        return self._abandon(job, "reference-timeout", message, workload_at_fault=True)

    def _abandon(self, job: Job, code: str, message: str, *, workload_at_fault: bool) -> Outcome:
        findings = [Finding(code=code, message=message)]
        report = ReferenceReport(verdict="invalid" if workload_at_fault else "error", findings=findings)
        return job.abandoned(report, self._environment or Environment())
