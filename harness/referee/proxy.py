"""The referee's handle on a candidate's process, for one workload."""

import dataclasses
from contextlib import suppress
from time import monotonic
from typing import get_type_hints

from harness.candidate.requests import Build, Failed, Release, Reply, Request
from harness.process.arena import Arena
from harness.process.child import LOG_BYTES, ChildDied, ChildTimeout
from harness.process.messages import Failure
from harness.referee.pool import Process


class Proxy:
    """All requests share one allowance of time, the build included, as in the contest."""

    def __init__(self, process: Process, device: str, timeout_s: float) -> None:
        self.process = process
        self.log = ""
        self._on_cpu = device == "cpu"
        self._interpreted = False
        self._timeout_s = self._left_s = timeout_s
        process.arena = process.arena or Arena(process.descriptor, device)
        process.arena.reserve()  # while a new process is still starting

    def build(self, request: Build) -> None:
        process = self.process
        self._interpreted = self._on_cpu and any("triton.jit" in s.content for s in request.solution.sources)
        if process.build_failure:
            failure, self.log = process.build_failure
            raise dataclasses.replace(failure)
        if process.built:
            return
        try:
            process.wait_until_ready()
        except (ChildDied, ChildTimeout):
            self._keep_log()
            message = "the candidate's process failed to start, before any of the solution ran; see its log"
            raise Failure("harness-error", message, "error") from None
        try:
            self.ask(request)
        except Failure as failure:
            process.build_failure = dataclasses.replace(failure), self.log  # a copy keeps no frame alive
            process.child.close()
            raise
        process.built = True

    def ask(self, request: Request[Reply]) -> Reply:
        child, arena, start = self.process.child, self.process.arena, monotonic()
        try:
            child.send(request, arena)
            reply = child.receive(self._left_s, get_type_hints(request.answer)["return"], Failed, arena=arena)
        except ChildTimeout:
            raise self._overtime(building=isinstance(request, Build)) from None
        except ChildDied as death:
            raise Failure("crash", f"its process {death}", official="RUNTIME_ERROR") from None
        finally:
            self._left_s -= monotonic() - start
            self._keep_log()
        if isinstance(reply, Failed):
            if reply.failure.replace:
                child.close()
            raise dataclasses.replace(reply.failure)
        return reply

    def release(self) -> None:
        if self.process.built and not self.process.child.closed:
            with suppress(Failure):
                self.ask(Release())

    def _overtime(self, *, building: bool) -> Failure:
        message = f"{'the build' if building else 'a call'} was still running after {self._timeout_s:g} s"
        if self._interpreted and not building:  # a slow interpreter and a hang look the same
            message += " in Triton's interpreter; choose smaller workloads, raise --timeout or use a GPU"
            return Failure("needs-gpu", message, "error")
        return Failure("timeout", f"{message}; if it is only slow, raise --timeout", official="TIMEOUT")

    def _keep_log(self) -> None:
        self.log += self.process.child.take_log()
        if len(self.log) > 3 * LOG_BYTES:
            self.log = f"{self.log[:LOG_BYTES]}\n[cut]\n{self.log[-LOG_BYTES:]}"
