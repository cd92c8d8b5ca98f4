"""What the coordinator and the referee say to each other, and how any step says that it cannot go on."""

from dataclasses import dataclass
from typing import Literal

from harness.formats.trace import Status
from harness.model.dependencies import Dependencies
from harness.model.result import Environment, Finding, Outcome, ReferenceReport
from harness.model.settings import Record


@dataclass(eq=False)
class Failure(Exception):
    """Ends a workload. `fail` blames the solution, `invalid` the workload, `error` the machine."""

    code: str
    message: str
    verdict: Literal["fail", "invalid", "error"] = "fail"
    official: Status | None = None
    output: str | None = None
    replace: bool = False  # the process cannot be used again

    @property
    def finding(self) -> Finding:
        return Finding(code=self.code, message=self.message, output=self.output)

    @property
    def report(self) -> ReferenceReport:
        """For a failure that no solution had a part in."""
        verdict: Literal["invalid", "error"] = "invalid" if self.verdict == "invalid" else "error"
        return ReferenceReport(verdict=verdict, findings=[self.finding])


class Started(Record):
    """The referee's first message."""

    environment: Environment


class ReferenceRunning(Record):
    """Sent as the dataset's code starts and stops, since it may hang."""

    running: bool


class Finished(Record):
    """The reply to a `Job`."""

    outcome: Outcome
    replace: bool  # the referee cannot be used again
    kept: Dependencies | None = None  # it now suits only this reference, and only while these are unchanged


class Reset(Record):
    """Forget every solution, and keep this many candidate processes ready. It has no reply."""

    spares: int
