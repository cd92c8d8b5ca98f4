"""Between our results and official traces."""

import os
from typing import Any

from harness.files.redaction import without_local_paths
from harness.formats.flashinfer.trace import (
    Correctness,
    Performance,
    Trace,
    TraceEnvironment,
    TraceEvaluation,
)
from harness.results.store.records import Context, StoredSolution, StoredWorkload
from harness.schema.result import Result
from harness.schema.workload import SafetensorsInput, Workload


def identity_of(trace: Trace) -> tuple[StoredSolution, StoredWorkload]:
    """Without digests: a trace holds neither source nor tensors."""
    workload = trace.workload
    stored_workload = StoredWorkload(trace.definition, "", workload.uuid, "", workload.model_dump_json())
    return StoredSolution(trace.solution or "", trace.definition, "", None), stored_workload


def figures_of(trace: Trace) -> dict[str, Any]:
    """What ranking needs of a Result. A trace holds the official verdict alone, so ours repeats it."""
    evaluation = _evaluation(trace)
    times = evaluation.performance or Performance()
    return {
        "verdict": "pass" if evaluation.status == "PASSED" else "fail",
        "official": evaluation.status,
        "latency_ms": _time(times.latency_ms),
        "spread_ms": None,
        "floor_ms": None,
        "reference_latency_ms": _time(times.reference_latency_ms),
        "timestamp": evaluation.timestamp,
        "edge_case": None,
    }


def context_of(trace: Trace, source: str) -> Context:
    environment = _evaluation(trace).environment
    libs = environment.libs
    return Context(
        origin="imported", hardware=environment.hardware, timer=libs.get("timer"), libs=libs, dataset=source
    )


def result_of(trace: Trace) -> Result:
    return Result(
        solution=trace.solution or "",
        definition=trace.definition,
        workload=trace.workload.uuid,
        axes=trace.workload.axes,
        log=_evaluation(trace).log,
        **figures_of(trace),
    )


def trace_of(result: Result, workload: Workload) -> Trace | None:
    """None where the contest would record nothing, or where a pass has no time to record.

    A trace is for others, so it has no log: that quotes source, and whatever the solution printed.
    """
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
    evaluation = TraceEvaluation(
        status=result.official,
        environment=TraceEnvironment(hardware=result.environment.hardware, libs=libs),
        timestamp=result.timestamp or "unknown",
        correctness=correctness if passed or result.official == "INCORRECT_NUMERICAL" else None,
        performance=Performance(
            latency_ms=latency, reference_latency_ms=reference, speedup_factor=reference / latency
        )
        if passed
        else None,
    )
    return Trace(
        definition=result.definition,
        workload=_portable(workload),
        solution=result.solution,
        evaluation=evaluation,
    )


def _portable(workload: Workload) -> Workload:
    inputs = {
        name: source.model_copy(update={"path": without_local_paths(source.path)})
        for name, source in workload.inputs.items()
        if isinstance(source, SafetensorsInput) and os.path.isabs(source.path)
    }
    return workload.model_copy(update={"inputs": workload.inputs | inputs})


def _evaluation(trace: Trace) -> TraceEvaluation:
    assert trace.evaluation is not None, "a bare workload is not a result"
    return trace.evaluation


def _time(milliseconds: float) -> float | None:
    """The format writes 0 for a time that was not taken. Under a picosecond or over years, neither was it."""
    return milliseconds if 1e-9 < milliseconds < 1e12 else None
