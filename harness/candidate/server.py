"""Answers the referee until the process is killed, and says whose fault a failure is."""

import sys
import traceback
from contextlib import suppress

import torch

from harness.candidate import builders, interpreter
from harness.candidate.guards import Instruments
from harness.candidate.session import Session
from harness.candidate.trial import Refused
from harness.gpu.cupti import open_tracer
from harness.model.result import Finding
from harness.process.arena import Arena
from harness.process.child import Message, Parent
from harness.process.health import describe_error, device_works, out_of_memory


def load_triton(device: str) -> None:
    with suppress(ImportError):  # Triton exists only on Linux; a solution that needs it is told so
        if device == "cpu":
            interpreter.mend()
        else:
            import triton  # noqa: F401  (while the referee is still starting)


def serve(parent: Parent, arena: int, device: str) -> None:
    if device != "cpu":
        open_tracer()
    session = Session(Arena(arena, device), device)
    instruments = Instruments()
    parent.send({})
    for request in parent:
        name = request.pop("request")
        try:
            with torch.no_grad():
                reply = getattr(session, name)(**request)
        except BaseException as error:  # a solution may raise SystemExit too
            reply = {"failure": _explain(error, name, session, device)}
        if finding := instruments.tampering():
            reply = {"failure": _failure(finding, "fail", None, replace=True)}
        parent.send(reply)


def _explain(error: BaseException, request: str, session: Session, device: str) -> Message:
    if isinstance(error, Refused):
        return _failure(error.finding, "fail", error.official, replace=error.official is None)
    if isinstance(error, builders.MissingTool):
        return _failure(Finding(code="missing-tool", message=str(error)), "error", None)
    if isinstance(error, builders.BuildError):
        print(error, file=sys.stderr)
        return _failure(Finding(code="build-error", message=str(error)), "fail", "COMPILE_ERROR")
    _print_own_frames(error)
    broken = out_of_memory(error) or not device_works(device)
    remedy = session.solution and builders.missing_package(error, session.solution)
    if remedy:
        return _failure(Finding(code="missing-tool", message=remedy), "error", None)
    if device == "cpu" and (remedy := interpreter.limitation(error)):
        return _failure(Finding(code="needs-gpu", message=remedy), "error", None)
    message = describe_error(error)
    if request in ("load", "release"):  # no code of the solution's runs in these
        code = "out-of-memory" if out_of_memory(error) else "harness-error"
        return _failure(Finding(code=code, message=message), "error", None, replace=True)
    code = "out-of-memory" if out_of_memory(error) else "gpu-fault" if broken else "exception"
    return _failure(Finding(code=code, message=message), "fail", "RUNTIME_ERROR", replace=broken)


def _failure(finding: Finding, verdict: str, official: str | None, *, replace: bool = False) -> Message:
    return {"finding": finding.model_dump(), "verdict": verdict, "official": official, "replace": replace}


def _print_own_frames(error: BaseException) -> None:
    """The traceback from the solution's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("harness."):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
