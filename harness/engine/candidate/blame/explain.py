"""From an exception in a candidate's process to a failure that names whose fault it is."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from harness import languages as builders
from harness.engine.candidate.blame.experiment import depends_on_machine
from harness.engine.process.health import describe_error, device_works, out_of_memory
from harness.languages import frames, no_gpu, notes, other_gpu
from harness.languages.native import left_out
from harness.languages.triton.triton_api import missing_api
from harness.schema.contest import TARGET
from harness.schema.failure import Failure
from harness.schema.solution import Solution


def explain(
    error: BaseException, solution: Solution | None, device: str, again: Callable[[], object] | None
) -> Failure:
    """`solution` is None if no code of its own was running. `again` builds it afresh and calls it."""
    if own := next((link for link in frames.causes(error) if isinstance(link, Failure)), None):
        return own
    if isinstance(error, builders.MissingTool):
        lacks_gpu = device == "cpu" and error.__cause__ and no_gpu.limitation(error.__cause__)
        return Failure("needs-gpu" if lacks_gpu else "missing-tool", str(error), "error")
    if isinstance(error, builders.BuildError):
        print(error, file=sys.stderr)
        suspected = Failure("build-error", str(error), official="COMPILE_ERROR")
    else:
        _print_own_frames(error)
        suspected = _at_face_value(error, device)
    if solution is None:
        code = "out-of-memory" if out_of_memory(error) else "harness-error"
        return Failure(code, describe_error(error), "error", replace=True)
    if any(frames.within(m, "bdb", "pdb") for link in frames.causes(error) for m in frames.modules(link)):
        suspected.message = "it stops in a debugger, which has no terminal here; remove the breakpoint"
        return suspected
    if suspected.code == "out-of-memory":
        return suspected
    with notes.busy("examining", suspected):
        try:
            failure = _excuse(error, solution, device, None if suspected.replace else again) or suspected
        except Exception:  # the solution may have left the process in any state
            traceback.print_exc()
            failure = suspected
    failure.replace = suspected.replace or not device_works(device)
    return failure


def _at_face_value(error: BaseException, device: str) -> Failure:
    # A launch with no code for this GPU leaves an error behind that the first look clears.
    broken = out_of_memory(error) or not (device_works(device) or device_works(device))
    code = "out-of-memory" if out_of_memory(error) else "gpu-fault" if broken else "exception"
    return Failure(code, describe_error(error), official="RUNTIME_ERROR", replace=broken)


def _excuse(
    error: BaseException, solution: Solution, device: str, again: Callable[[], object] | None
) -> Failure | None:
    if remedy := missing_api(error) or builders.missing_package(error, solution):
        return Failure("missing-tool", remedy, "error")
    cause = error.__cause__ if isinstance(error, builders.BuildError) else error
    if cause is None:  # the builder has said all there is to say
        return None
    if device == "cpu":
        return _without_gpu(cause, again)
    here = other_gpu.capability(device)
    evidence = here and _for_another_gpu(cause, here, device, again)
    if here and not evidence and not device_works(device):  # as when the other branch is a trap
        evidence = left_out.in_sources(solution, here)
    return other_gpu.failure(here, evidence) if here and evidence else None


def _without_gpu(error: BaseException, again: Callable[[], object] | None) -> Failure | None:
    remedy = no_gpu.limitation(error)
    if not remedy and "harness.languages.triton.interpreter.launch" in frames.modules(error):
        remedy = _interpreter_at_fault(error)
    elif not remedy and again and depends_on_machine(error, "cpu", again):
        remedy = no_gpu.needs_gpu(error)
    return Failure("needs-gpu", remedy, "error") if remedy else None


def _interpreter_at_fault(error: BaseException) -> str | None:
    """A kernel that compiles cannot raise on a GPU, so here it has met a gap in the interpreter."""
    passed = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    # It asserts what a descriptor must keep to, which a GPU does not check but needs.
    checked = isinstance(error, AssertionError) and frames.modules(error)[-1] == "triton.runtime.interpreter"
    if "_run_programs" not in passed or checked or _faults(error, TARGET) != []:
        return None
    return f"Triton's interpreter fails on a kernel that compiles: {describe_error(error)}. {no_gpu.REMEDY}"


def _faults(error: BaseException, target: str) -> list[dict[str, Any]] | None:
    """Why the Triton launch that raised `error` does not compile for `target`. None if there is none."""
    from harness.languages.triton.compile_for import compile_choices
    from harness.languages.triton.launches import failed_choice

    choice = failed_choice(error)
    return compile_choices([choice], [target], resources=False)["faults"] if choice else None


def _for_another_gpu(
    error: BaseException, here: tuple[int, int], device: str, again: Callable[[], object] | None
) -> str | None:
    if any("triton.runtime.jit" in frames.modules(link) for link in frames.causes(error)):
        local = _faults(error, f"sm_{here[0]}{here[1]}")
        if local and _faults(error, TARGET) == []:
            return f"{local[0]['kernel']} compiles for {TARGET}, but not here ({local[0]['error'][-600:]})."
        if local is not None:
            return None
    if evidence := (
        other_gpu.in_exception(error, here) or other_gpu.in_libraries(here) or _compiled_ahead(error, here)
    ):
        return evidence
    if again and depends_on_machine(error, device, again):
        return f"told that this is an {TARGET}, it gets past this error ({describe_error(error)})."
    return None


def _compiled_ahead(error: BaseException, here: tuple[int, int]) -> str | None:
    """For a kernel from `triton.compile` or `warmup`, which no launch of ours has seen."""
    for frame, _ in (step for link in frames.causes(error) for step in traceback.walk_tb(link.__traceback__)):
        if frame.f_globals.get("__name__") != "triton.compiler.compiler":
            continue
        from harness.languages.triton.compile_for import error_for

        values = frame.f_locals
        if frame.f_code.co_name == "_init_handles":
            source, options = values["self"].src, values["self"].metadata
        elif frame.f_code.co_name == "compile" and hasattr(values["options"], "num_warps"):
            source, options = values["src"], values["options"]
        else:
            continue
        local = error_for(source, options, f"sm_{here[0]}{here[1]}")
        if local and not error_for(source, options, TARGET):
            return f"{source.name} compiles for {TARGET}, but not here ({local[-600:]})."
    return None


def _print_own_frames(error: BaseException) -> None:
    """The traceback from the solution's first frame on."""
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_globals.get("__name__", "").startswith("harness."):
        entry = entry.tb_next
    traceback.print_exception(type(error), error, entry)
