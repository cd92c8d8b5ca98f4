"""The referee's handle on a candidate's process, for one workload."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, get_type_hints

from harness.engine.candidate.confined import MoveIn
from harness.engine.candidate.inspection import Excuse
from harness.engine.candidate.requests import Build, Failed, Release, Reply, Request, Share
from harness.engine.gpu import lease
from harness.engine.process.arena import Arena
from harness.engine.process.child import LOG_BYTES, ChildDied, ChildTimeout, OverCap
from harness.engine.process.ipc import create_ipc_buffer
from harness.engine.referee.pool import Process
from harness.languages import other_gpu
from harness.languages.notes import Note, Phase
from harness.languages.triton.stubs import Stub, build_for_all
from harness.sandbox import denials
from harness.schema.dependencies import Dependencies
from harness.schema.device import Device
from harness.schema.failure import Failure
from harness.schema.result import Finding

_EXAMINING_S = 300
_SLOW_S = 0.25
_IPC_STEP_BYTES = 128 << 20
_IPC_SHARE_OF_GPU = 1 / 32  # what does not fit goes through the host

_compilers = ThreadPoolExecutor(2)


class Proxy:
    """All requests share one allowance of time, the build included, as in the contest."""

    def __init__(self, process: Process, device: Device, timeout_s: float) -> None:
        self.process = process
        self.log = ""
        self.findings: list[Finding] = []  # that the process reported as it worked
        self.device = device
        self._interpreted_s = 0.0
        self._timeout_s = self.left_s = timeout_s
        process.arena = process.arena or Arena(process.descriptor, device)

    @property
    def slowly_interpreted(self) -> bool:
        return self._interpreted_s > _SLOW_S

    def build(self, request: Build) -> None:
        process = self.process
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
            self.ask(MoveIn(folder=process.give_to(request.solution.digest)))
            self.ask(request)
        except Failure as failure:
            process.build_failure = dataclasses.replace(failure), self.log  # a copy keeps no frame alive
            process.child.close()
            raise
        process.built = True

    def make_room(self, size: int) -> None:
        """For messages of this many bytes to stay on the GPU."""
        process = self.process
        if not process.shares_memory or size <= process.arena.ipc_bytes:
            return
        most = int(_IPC_SHARE_OF_GPU * self.device.memory_bytes)
        size = min(size // _IPC_STEP_BYTES + 1, most // _IPC_STEP_BYTES) * _IPC_STEP_BYTES
        if size <= process.arena.ipc_bytes:
            return
        process.shares_memory = False
        if buffer := create_ipc_buffer(size):
            try:
                process.shares_memory = self.ask(Share(handle=buffer.handle, size=size)).opened
            finally:
                process.arena.use(buffer) if process.shares_memory else buffer.close()

    def ask(self, request: Request[Reply]) -> Reply:
        with lease.lent():
            self.post(request)
            return self.reply_to(request)

    def post(self, request: Request[Reply]) -> None:
        """Does not wait. The reply must be taken before anything else is sent."""
        self.process.child.send(request, self.process.arena)

    def reply_to(self, request: Request[Reply]) -> Reply:
        child, arena = self.process.child, self.process.arena
        kinds = _reply_type(type(request)), Failed, Note, Stub
        activity: Phase = "running"
        suspected, start, logged = None, monotonic(), len(self.log)
        try:
            while True:
                try:
                    limit_s = max(self._timeout_s, _EXAMINING_S) if activity == "examining" else self.left_s
                    reply = child.receive(limit_s, *kinds, arena=arena)
                finally:
                    now = monotonic()
                    self._charge(activity, now - start)
                    start = now
                if isinstance(reply, Stub):
                    _compilers.submit(build_for_all, reply)
                    continue
                if not isinstance(reply, Note):
                    break
                activity, suspected = reply.activity, reply.suspected or suspected
                self.findings += [reply.finding] if reply.finding else []
                self.process.dependencies = reply.dependencies or self.process.dependencies
        except ChildTimeout:
            self._lose_track()
            raise suspected or self._overtime(activity, building=isinstance(request, Build)) from None
        except OverCap as excess:
            self._lose_track()
            raise Failure(denials.CODE, denials.over_cap(str(excess)), "error") from None
        except ChildDied as death:
            self._lose_track()
            raise suspected or self._crash(activity, death) from None
        finally:
            self._keep_log()
        if isinstance(reply, Failed):
            if reply.failure.replace:
                child.close()
            if reply.failure.verdict == "fail" and (denial := denials.in_log(self.log[logged:])):
                raise Failure(denials.CODE, f"{denial}. It ended with {reply.failure.message}", "error")
            raise dataclasses.replace(reply.failure)
        return reply

    def excuse(self) -> Failure | None:
        """For a solution that gave wrong outputs: its code may be for another GPU."""
        if not self.device.is_gpu or self.process.child.closed:
            return None
        return self.ask(Excuse()).failure

    def release(self) -> None:
        if self.process.built and not self.process.child.closed:
            with suppress(Failure):
                self.ask(Release())

    @property
    def dependencies(self) -> Dependencies:
        return self.process.dependencies or Dependencies(complete=False)

    def _lose_track(self) -> None:
        self.process.dependencies = self.dependencies | Dependencies(complete=False)

    def _charge(self, activity: Phase, seconds: float) -> None:
        if activity != "examining":
            self.left_s -= seconds
        if activity == "interpreting":
            self._interpreted_s += seconds

    def _crash(self, activity: Phase, death: ChildDied) -> Failure:
        if activity == "compiling" and (here := other_gpu.capability(self.device)):
            # LLVM ends the process on an instruction that the target lacks.
            return other_gpu.failure(here, f"Triton's compiler {death}; see the log.")
        return Failure("crash", f"its process {death}", official="RUNTIME_ERROR")

    def _overtime(self, activity: Phase, *, building: bool) -> Failure:
        if activity == "examining":
            return Failure("harness-error", "its kernels took too long to check; raise --timeout", "error")
        message = f"{'the build' if building else 'a call'} was still running after {self._timeout_s:g} s"
        # A slow interpreter and a hang inside it look the same.
        if activity == "interpreting" or self._interpreted_s > self._timeout_s / 2:
            message += " in Triton's interpreter; choose smaller workloads, raise --timeout or use a GPU"
            return Failure("needs-gpu", message, "error")
        return Failure("timeout", f"{message}; if it is only slow, raise --timeout", official="TIMEOUT")

    def _keep_log(self) -> None:
        self.log += self.process.child.take_log()
        if len(self.log) > 3 * LOG_BYTES:
            self.log = f"{self.log[:LOG_BYTES]}\n[cut]\n{self.log[-LOG_BYTES:]}"


@functools.cache
def _reply_type(kind: type[Request]) -> Any:
    return get_type_hints(kind.answer)["return"]
