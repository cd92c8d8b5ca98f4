"""Answers the referee until the process is killed, and says whose fault a failure is."""

import sys
import traceback

import torch

from harness.candidate import builders, interpreter
from harness.candidate.guards import Instruments
from harness.candidate.requests import REQUESTS, Done, Failed, Load, Release, Request, Session
from harness.gpu.cupti import open_tracer
from harness.process.arena import Arena
from harness.process.child import Parent, decode, encode
from harness.process.health import describe_error, device_works, out_of_memory
from harness.process.messages import Failure


def serve(parent: Parent, descriptor: int, device: str) -> None:
    if device != "cpu":
        open_tracer()
    session, arena, instruments = Session(device), Arena(descriptor, device), Instruments()
    parent.send(encode(Done()))
    for line in parent.requests():
        request: Request | None = None
        try:
            with torch.no_grad():
                request = decode(line, REQUESTS, arena)
                reply = encode(request.answer(session), arena)
        except BaseException as error:  # a solution may raise SystemExit too
            reply = encode(Failed(failure=_explain(error, request, session)))
        if finding := instruments.tampering():
            reply = encode(Failed(failure=Failure(finding.code, finding.message, replace=True)))
        parent.send(reply)


def _explain(error: BaseException, request: Request | None, session: Session) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, builders.MissingTool):
        return Failure("missing-tool", str(error), "error")
    if isinstance(error, builders.BuildError):
        print(error, file=sys.stderr)
        return Failure("build-error", str(error), official="COMPILE_ERROR")
    _print_own_frames(error)
    broken = out_of_memory(error) or not device_works(session.device)
    if remedy := session.solution and builders.missing_package(error, session.solution):
        return Failure("missing-tool", remedy, "error")
    if session.device == "cpu" and (remedy := interpreter.limitation(error)):
        return Failure("needs-gpu", remedy, "error")
    if isinstance(request, Load | Release | None):  # no code of the solution's has run
        code = "out-of-memory" if out_of_memory(error) else "harness-error"
        return Failure(code, describe_error(error), "error", replace=True)
    code = "out-of-memory" if out_of_memory(error) else "gpu-fault" if broken else "exception"
    return Failure(code, describe_error(error), official="RUNTIME_ERROR", replace=broken)


def _print_own_frames(error: BaseException) -> None:
    """The traceback from the solution's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("harness."):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
