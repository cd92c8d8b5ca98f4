"""The referee's handle on a candidate's process, for one workload."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from torch import Tensor

from harness.formats.definition import Definition
from harness.formats.solution import Solution
from harness.judge.tensors import Inputs
from harness.model.result import Finding, Status, Verdict
from harness.process.arena import Arena
from harness.process.child import LOG_BYTES, ChildDied, ChildTimeout, Message
from harness.referee.roster import Process


class Failure(Exception):
    """The candidate cannot go on with this workload."""

    def __init__(self, finding: Finding, verdict: Verdict, official: Status | None) -> None:
        super().__init__(finding.message)
        self.finding = finding
        self.verdict = verdict
        self.official = official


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

    def build(self, solution: Solution, definition: Definition, fewest_outputs: int | None) -> None:
        process = self.process
        self._interpreted = self._on_cpu and any(
            "triton.jit" in source.content for source in solution.sources
        )
        if process.build_failure:
            *why, self.log = process.build_failure
            raise Failure(*why)
        if process.built:
            return
        self._start()
        try:
            self.ask(
                "build",
                solution=solution.model_dump(mode="json"),
                definition=definition.model_dump(mode="json"),
                fewest_outputs=fewest_outputs,
            )
        except Failure as failure:
            process.build_failure = (failure.finding, failure.verdict, failure.official, self.log)
            process.child.close()
            raise
        process.built = True

    def _start(self) -> None:
        try:
            self.process.wait_until_ready()
        except (ChildDied, ChildTimeout):
            self._keep_log()
            message = "the candidate's process failed to start, before any of the solution ran; see its log"
            raise Failure(Finding(code="harness-error", message=message), "error", None) from None

    def ask(self, request: str, **arguments: Any) -> Message:
        child, start = self.process.child, monotonic()
        try:
            child.send({"request": request, **arguments})
            reply = child.receive(self._left_s)
        except ChildTimeout:
            raise self._overtime(request) from None
        except ChildDied as death:
            raise Failure(
                Finding(code="crash", message=f"its process {death}"), "fail", "RUNTIME_ERROR"
            ) from None
        finally:
            self._left_s -= monotonic() - start
            self._keep_log()
        if failure := reply.get("failure"):
            if failure["replace"]:
                child.close()
            raise Failure(Finding(**failure["finding"]), failure["verdict"], failure["official"])
        return reply

    def pack(self, inputs: Inputs) -> Message:
        return dict(zip(inputs, self.process.arena.pack(list(inputs.values())), strict=True))

    def unpack(self, described: Sequence[Message]) -> list[Tensor]:
        return self.process.arena.unpack(described)

    def _overtime(self, request: str) -> Failure:
        doing = "the build" if request == "build" else "a call"
        message = f"{doing} was still running after {self._timeout_s:g} s"
        if self._interpreted and request != "build":  # a slow interpreter and a hang look the same
            message += " in Triton's interpreter; choose smaller workloads, raise --timeout or use a GPU"
            return Failure(Finding(code="needs-gpu", message=message), "error", None)
        message += "; if it is only slow, raise --timeout"
        return Failure(Finding(code="timeout", message=message), "fail", "TIMEOUT")

    def _keep_log(self) -> None:
        self.log += self.process.child.take_log()
        if len(self.log) > 3 * LOG_BYTES:
            self.log = f"{self.log[:LOG_BYTES]}\n[cut]\n{self.log[-LOG_BYTES:]}"
