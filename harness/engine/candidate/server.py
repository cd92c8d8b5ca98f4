"""Answers the referee until the process is killed."""

import functools
import os

import torch

from harness.engine.candidate.blame.explain import explain
from harness.engine.candidate.confined import MoveIn, denial_behind
from harness.engine.candidate.guards import PatchDetector
from harness.engine.candidate.inspection import INSPECTIONS
from harness.engine.candidate.instrumented import BareCall
from harness.engine.candidate.requests import (
    REQUESTS,
    Build,
    Done,
    Failed,
    Load,
    ReadTimes,
    Release,
    Request,
    Session,
    Share,
    Time,
)
from harness.engine.candidate.trial import Trial
from harness.engine.gpu.cupti import open_tracer
from harness.engine.process.arena import Arena
from harness.engine.process.child import Parent, decode, encode
from harness.engine.process.observer import Observer
from harness.languages import notes
from harness.languages.triton import stubs
from harness.sandbox import denials
from harness.schema import UNDER_TOOL
from harness.schema.device import CPU, Device
from harness.schema.failure import Failure
from harness.schema.result import Finding

_KINDS: tuple[type[Request], ...] = (*REQUESTS, *INSPECTIONS, BareCall, MoveIn)
_OUR_OWN = MoveIn | Share | Load | Release  # they call nothing of the solution's
_UNCHECKED = _OUR_OWN | Time  # for tampering. `ReadTimes` follows that, and does not hold up the GPU


def serve(parent: Parent, descriptor: int, device: Device) -> None:
    # A tool cannot share a process with CUPTI, and a profiler would save pinned memory for every launch.
    own_device = CPU if UNDER_TOOL in os.environ else device
    if own_device.is_gpu:
        open_tracer()
    else:
        device.synchronize()  # on a GPU it creates the context, as the warm-up would have
    session, arena, patches = Session(device), Arena(descriptor, own_device), PatchDetector()
    session.arena = arena
    parent.send(encode(Done()))
    notes.send_to(lambda note: parent.send(encode(note)))
    own = os.getpid()
    if not device.interprets:
        stubs.share(lambda stub: parent.send(encode(stub)) if os.getpid() == own else None)
    build: Build | None = None
    observer, reported = Observer(), None
    for line in parent.requests():
        request: Request | None = None
        with torch.no_grad(), observer.watching():
            try:
                request = decode(line, _KINDS, arena)
                build = request if isinstance(request, Build) else build
                for source in request.solution.sources if isinstance(request, Build) else ():
                    observer.read_text(source.content)
                reply = encode(request.answer(session), arena)
            except BaseException as error:  # a solution may raise SystemExit too
                solution = None if isinstance(request, _OUR_OWN | ReadTimes | None) else session.solution
                again = functools.partial(_again, build, session)
                reply = encode(
                    Failed(failure=denial_behind(error) or explain(error, solution, device, again))
                )
        if not isinstance(request, _UNCHECKED) and (finding := patches.tampering()):
            reply = encode(Failed(failure=Failure(finding.code, finding.message, replace=True)))
        for denial in observer.take_denials():
            notes.report(Finding(code=denials.CODE, message=denial, severity="warning"))
        if reported != (reported := observer.dependencies()):
            parent.send(encode(notes.Note(activity="running", dependencies=reported)))
        parent.send(reply)


def _again(build: Build | None, session: Session) -> None:
    """Build the solution and call it on the latest inputs, leaving `session` as it is."""
    assert build
    scratch = Session(session.device)
    build.answer(scratch)
    for trial in session.trials[-1:]:
        Trial(scratch.program, trial.pristine, trial.specs).call()
