"""A line of an official JSONL file: a bare workload, or a workload with one solution's result."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from harness.schema.fields import Model, Name
from harness.schema.result import Status
from harness.schema.workload import Workload


def _not_negative(error: float) -> float:
    if error < 0:  # NaN is allowed
        raise ValueError("cannot be negative")
    return error


Error = Annotated[float, AfterValidator(_not_negative)]
Measure = Annotated[float, Field(ge=0)]


class Correctness(Model):
    max_relative_error: Error = 0.0
    max_absolute_error: Error = 0.0
    extra: dict[str, Any] | None = None


class Performance(Model):
    latency_ms: Measure = 0.0
    reference_latency_ms: Measure = 0.0
    speedup_factor: Measure = 0.0  # over the reference, so not the contest's score


class TraceEnvironment(Model):
    hardware: Name
    libs: dict[str, str] = Field(default_factory=dict)


class TraceEvaluation(Model):
    status: Status
    environment: TraceEnvironment
    timestamp: Name
    log: str = ""
    correctness: Correctness | None = None
    performance: Performance | None = None

    @model_validator(mode="after")
    def _blocks_fit_the_status(self) -> Self:
        needed = {
            "correctness": self.status in ("PASSED", "INCORRECT_NUMERICAL"),
            "performance": self.status == "PASSED",
        }
        for block, is_needed in needed.items():
            if is_needed != (getattr(self, block) is not None):
                raise ValueError(f'status {self.status} {"needs" if is_needed else "cannot have"} "{block}"')
        return self


class Trace(Model):
    definition: Name
    workload: Workload
    solution: str | None = None
    evaluation: TraceEvaluation | None = None

    @property
    def is_bare_workload(self) -> bool:
        return self.solution is None and self.evaluation is None
