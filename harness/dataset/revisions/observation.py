"""What running a workload showed, in a form that is small enough to keep and can be compared."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from pydantic import Field

from harness.files.redaction import public_message
from harness.schema.dependencies import Dependencies
from harness.schema.fields import Model, Size
from harness.schema.result import (
    JUDGE_VERSION,
    Finding,
    ReferenceReport,
    Result,
    TokenStatistics,
    Verdict,
    errors_in,
)

DIGEST_LENGTH = 16  # enough to notice a change, and it keeps lock files small


class OutputProfile(Model):
    rows: Size  # tokens, for most outputs
    std: list[float]  # per row, or the root mean square over each of a few equal runs of rows
    sketch: list[float]  # seeded random projections of the whole output

    def condensed(self, runs: int) -> "OutputProfile":
        if len(self.std) <= runs:
            return self
        bounds = [len(self.std) * index // max(runs, 1) for index in range(runs + 1)]
        std = [math.hypot(*self.std[begin:end]) / math.sqrt(end - begin) for begin, end in pairwise(bounds)]
        return OutputProfile(rows=self.rows, std=_rounded(std), sketch=self.sketch)


class Explained(Model):
    cause: str = ""  # as others may read it
    message: str = Field(default="", exclude=True)  # all of it, which no lock file holds

    @property
    def whole_cause(self) -> str:
        return self.message or self.cause


class SolutionRun(Explained):
    digest: str
    verdict: Verdict
    latency_ms: float | None = None
    spread_ms: float | None = None
    timer: str | None = None
    hardware: str = ""
    judge_version: int = 0
    self_contained: bool = False  # it was seen to read no file but its sources and installed packages

    def stands_for(self, digest: str) -> bool:
        """Whether to judge the solution with this digest again would only repeat it."""
        is_current = self.self_contained and self.judge_version >= JUDGE_VERSION
        return is_current and self.digest == digest and self.verdict in ("pass", "fail")


class Observation(Explained):
    """The reference on one workload, and each solution that was run on it."""

    verdict: Literal["pass", "invalid", "error"]
    codes: list[str] = Field(default_factory=list)  # of the findings that decided the verdict
    warnings: dict[str, str] = Field(default_factory=dict)  # code -> message
    random: bool = False  # its outputs are samples
    reads_outside: bool = False  # it may rest on files or variables, which no digest here covers
    generator: str | None = None  # what drew the random inputs, if there are any
    outputs: dict[str, OutputProfile] = Field(default_factory=dict)
    solutions: dict[str, SolutionRun] = Field(default_factory=dict)

    @property
    def trouble(self) -> str | None:
        """Why the machine could not run something, if so."""
        runs: list[Observation | SolutionRun] = [self, *self.solutions.values()]
        return next((run.whole_cause or "no cause was given" for run in runs if run.verdict == "error"), None)


def observe_reference(report: ReferenceReport, generator: str | None) -> Observation:
    return Observation(
        verdict=report.verdict,
        codes=sorted({finding.code for finding in report.findings if finding.severity == "error"}),
        **_cause(report.findings),
        warnings={
            f.code: public_message(f.code, f.message) for f in report.findings if f.severity == "warning"
        },
        random=report.random,
        reads_outside=report.verdict == "pass" and not report.stands_alone,
        generator=generator,
        outputs={statistics.output: _profile(statistics) for statistics in report.statistics},
    )


def observe_solution(result: Result, dependencies: Dependencies | None) -> SolutionRun:
    return SolutionRun(
        digest=result.digests.solution[:DIGEST_LENGTH],
        verdict=result.verdict,
        **_cause(result.findings),
        latency_ms=result.latency_ms,
        spread_ms=result.spread_ms,
        timer=result.timer,
        hardware=result.environment.hardware,
        judge_version=result.judge_version,
        self_contained=dependencies is not None and dependencies.complete and not dependencies.files,
    )


def _profile(statistics: TokenStatistics) -> OutputProfile:
    return OutputProfile(
        rows=len(statistics.std), std=_rounded(statistics.std), sketch=_rounded(statistics.sketch)
    )


def _rounded(values: Sequence[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def _cause(findings: list[Finding]) -> dict[str, Any]:
    for first in errors_in(findings):
        return {
            "cause": f"[{first.code}] {public_message(first.code, first.message)}",
            "message": first.message,
        }
    return {}
