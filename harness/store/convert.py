"""Between our results and official traces."""

import math

from harness.formats.result import Environment, Finding, Result
from harness.formats.trace import Correctness, Evaluation, Performance, Trace, TraceEnvironment
from harness.formats.workload import Workload
from harness.report.text import printable


def result_of(trace: Trace) -> Result:
    """A trace holds the official verdict alone, so ours repeats it."""
    evaluation = trace.evaluation
    assert evaluation is not None and trace.solution is not None
    errors, times = evaluation.correctness, evaluation.performance or Performance()
    passed = evaluation.status == "PASSED"
    return Result(
        solution=trace.solution,
        definition=trace.definition,
        workload=trace.workload.uuid,
        axes=trace.workload.axes,
        verdict="pass" if passed else "fail",
        official=evaluation.status,
        findings=[] if passed else [Finding(code="imported", message=f"the trace says {evaluation.status}")],
        latency_ms=_time(times.latency_ms),
        reference_latency_ms=_time(times.reference_latency_ms),
        max_absolute_error=errors.max_absolute_error if errors else None,
        max_relative_error=errors.max_relative_error if errors else None,
        environment=Environment(hardware=evaluation.environment.hardware, libs=evaluation.environment.libs),
        timestamp=evaluation.timestamp,
        log=evaluation.log,
    )


def trace_of(result: Result, workload: Workload) -> Trace | None:
    """None where the contest would record nothing, or where a pass has no time to record."""
    passed = result.official == "PASSED"
    if result.official is None or (passed and not result.latency_ms):
        return None
    latency, reference = result.latency_ms or 0.0, result.reference_latency_ms or 0.0
    correctness = Correctness(
        max_absolute_error=result.max_absolute_error or 0.0,
        max_relative_error=result.max_relative_error or 0.0,
        extra=result.extra,
    )
    # The format has no field for the timer, and a time means little without it.
    libs = result.environment.libs | ({"timer": result.timer} if result.timer else {})
    evaluation = Evaluation(
        status=result.official,
        environment=TraceEnvironment(hardware=result.environment.hardware, libs=libs),
        timestamp=result.timestamp or "unknown",
        log=printable(result.log),
        correctness=correctness if passed or result.official == "INCORRECT_NUMERICAL" else None,
        performance=Performance(
            latency_ms=latency, reference_latency_ms=reference, speedup_factor=reference / latency
        )
        if passed
        else None,
    )
    return Trace(
        definition=result.definition, workload=workload, solution=result.solution, evaluation=evaluation
    )


def _time(milliseconds: float) -> float | None:
    """The format writes 0 for a time that was not taken."""
    return milliseconds if 0 < milliseconds < math.inf else None
