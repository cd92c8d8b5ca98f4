"""Answers the referee until the process is killed."""

import functools

import torch

from harness.candidate import journal, notes
from harness.candidate.blame.explain import explain
from harness.candidate.guards import Instruments
from harness.candidate.inspection import INSPECTIONS
from harness.candidate.requests import REQUESTS, Build, Done, Failed, Load, Release, Request, Session
from harness.candidate.trial import Trial
from harness.gpu.cupti import open_tracer
from harness.process.arena import Arena
from harness.process.child import Parent, decode, encode
from harness.process.messages import Failure


def serve(parent: Parent, descriptor: int, device: str) -> None:
    if device != "cpu":
        open_tracer()
    session, arena, instruments = Session(device), Arena(descriptor, device), Instruments()
    parent.send(encode(Done()))
    notes.send_to(lambda note: parent.send(encode(note)))
    build: Build | None = None
    for line in parent.requests():
        request: Request | None = None
        with torch.no_grad():
            try:
                request = decode(line, (*REQUESTS, *INSPECTIONS), arena)
                build = request if isinstance(request, Build) else build
                if isinstance(request, Release):
                    journal.clear()
                reply = encode(request.answer(session), arena)
            except BaseException as error:  # a solution may raise SystemExit too
                solution = None if isinstance(request, Load | Release | None) else session.solution
                again = functools.partial(_again, build, session)
                reply = encode(Failed(failure=explain(error, solution, device, again)))
        if finding := instruments.tampering():
            reply = encode(Failed(failure=Failure(finding.code, finding.message, replace=True)))
        parent.send(reply)


def _again(build: Build | None, session: Session) -> None:
    """Build the solution and call it on the latest inputs, leaving `session` as it is."""
    assert build
    scratch = Session(session.device)
    build.answer(scratch)
    for trial in session.trials[-1:]:
        Trial(scratch.program, trial.pristine, trial.specs).call()
