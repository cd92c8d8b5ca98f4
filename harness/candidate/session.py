"""The requests that a candidate's process answers. It never sees an expected value."""

from collections.abc import Sequence
from typing import Any

from harness.candidate import builders
from harness.candidate.trial import OutputSpec, Program, Refused, Trial
from harness.candidate.watch import Watch
from harness.formats.definition import Definition
from harness.formats.solution import Solution
from harness.gpu import timing
from harness.judge.tensors import Inputs, tiled
from harness.model.result import Finding
from harness.process.arena import Arena
from harness.process.child import Message
from harness.process.health import share_memory

_CPU_BUDGET_S = 0.25  # an interpreted kernel takes seconds, and its wall time ranks nothing
_UNTIMED_CALLS = 6  # the official timer's own, before the warm-ups


class Session:
    def __init__(self, arena: Arena, device: str) -> None:
        self._arena = arena
        self._device = device
        self._trials: list[Trial] = []
        self._left_thread = False
        self._persisting_bytes = 0 if device == "cpu" else timing.persisting_l2_bytes()
        self.solution: Solution | None = None

    def build(self, solution: Message, definition: Message, fewest_outputs: int | None) -> Message:
        self.solution = Solution.model_validate(solution)
        function = builders.build(self.solution, Definition.model_validate(definition), self._device)
        passing = self.solution.spec.destination_passing_style
        self._program = Program(function, passing, self._device, None if passing else fewest_outputs)
        return {}

    def load(self, inputs: Message, order: list[str], outputs: list[Message]) -> Message:
        """Add a trial. Inputs that are left out are the same as the first trial's."""
        known = (self._trials[0].pristine if self._trials else {}) | self._unpack(inputs)
        specs = [OutputSpec(**spec) for spec in outputs]
        self._trials.append(Trial(self._program, {name: known[name] for name in order}, specs))
        return {}

    def call(self, index: int, writable: list[str]) -> Message:
        """One checked call. The `writable` inputs follow the outputs."""
        trial = self._trials[index]
        left_thread, changed_later = trial.call_watched()
        # One call may start a library's threads; a thread from every call is doing the call's work.
        if changed_later or (left_thread and self._left_thread):
            message = "a thread was still working when the call returned; its work would not be timed"
            raise Refused(Finding(code="background-thread", message=message), None)
        self._left_thread = left_thread
        outputs = trial.outputs()
        findings = trial.side_effects(outputs, writable)
        trial.judged = [output.clone() for output in outputs]
        packed = self._arena.pack([*outputs, *(trial.working[name] for name in writable)])
        return {
            "outputs": packed[: len(outputs)],
            "written": packed[len(outputs) :],
            "left_thread": left_thread,
            "findings": _dump(findings),
        }

    def time(
        self, index: int, warmup: int, iterations: int, sample: int | None, writable: list[str]
    ) -> Message:
        trial = self._trials[index]
        watch = Watch(trial, sample)
        measurement = timing.measure(
            trial.call,
            warmup=0 if self._device == "cpu" else _UNTIMED_CALLS + warmup,
            iterations=iterations,
            before=trial.prepare,
            after=watch.look,
            device=self._device,
            cpu_budget_s=_CPU_BUDGET_S,
        )
        findings = trial.side_effects(trial.outputs(), writable) + self._escapes(trial, measurement)
        kept = dict(watch.kept.values())
        packed = iter(self._arena.pack([output for outputs in kept.values() for output in outputs]))
        return {
            "measurement": _describe(measurement),
            "differing": watch.differing,
            "kept": [[call, [next(packed) for _ in outputs]] for call, outputs in kept.items()],
            "findings": _dump(findings),
        }

    def audit(self, index: int, inputs: Message, repeats: int) -> Message:
        """Time the first call on new values at the old addresses, and then repeats of it."""
        trial = self._trials[index]
        trial.overwrite(self._unpack(inputs))
        first: list[Any] = []

        def keep_first() -> None:
            if not first:
                first.extend(self._arena.pack(trial.outputs()))

        measurement = timing.measure(
            trial.call,
            warmup=0,
            iterations=1 + repeats,
            before=trial.prepare,
            after=keep_first,
            device=self._device,
        )
        return {"outputs": first, "measurement": _describe(measurement)}

    def sample(self, tiles: int, calls: int) -> Message:
        """Call a sampler on the first trial's batch, repeated `tiles` times along its first axis."""
        first = self._trials[0]
        spec = first.specs[0]
        shape = [spec.shape[0] * tiles, *spec.shape[1:]] if spec.shape else spec.shape
        trial = Trial(
            self._program,
            tiled(first.pristine, tiles),
            [OutputSpec(spec.name, shape, spec.dtype, spec.most_elements * tiles)],
        )
        trial.written = first.written
        draws = []
        for _ in range(calls):
            trial.prepare()
            trial.call()
            self._program.synchronize()
            draws.append(trial.outputs()[0].clone())
        return {"outputs": self._arena.pack(draws)}

    def compile(self, targets: list[str]) -> Message:
        """Compile the Triton kernels that a call launches, without running them."""
        from harness.candidate.compile_for import compile_launches, record_launches  # needs Triton

        first = self._trials[0]
        with record_launches(execute=False) as launches:
            try:
                Trial(self._program, first.pristine, first.specs).call()
            except Exception as error:  # its host code may need what the kernels would have written
                print(f"only the launches before this error were compiled: {error!r}")
        return {"kernels": compile_launches(launches, targets)}

    def release(self) -> Message:
        self._trials.clear()
        self._left_thread = False
        share_memory(self._device)
        return {}

    def _unpack(self, inputs: Message) -> Inputs:
        return dict(zip(inputs, self._arena.unpack(list(inputs.values())), strict=True))

    def _escapes(self, trial: Trial, measurement: timing.Measurement) -> list[Finding]:
        """Ways in which GPU work could dodge the timer or the flush."""
        if self._device == "cpu":
            return []
        findings = []
        if measurement.late:
            message = "GPU work was launched by another thread after the call had returned"
            findings.append(Finding(code="background-thread", message=message))
        streams = {activity.stream for call in measurement.activities for activity in call}
        if streams - {measurement.stream}:
            trial.prepare()
            if timing.unordered_work(trial.call):
                message = (
                    "work ran on another stream without being ordered with the caller's; "
                    "make that stream wait for the current one first, and the current one wait for it after"
                )
                findings.append(Finding(code="side-stream", message=message))
        if timing.persisting_l2_bytes() != self._persisting_bytes:
            message = (
                "the solution sets L2 aside for persisting lines; they were evicted before each timed call"
            )
            findings.append(Finding(code="persisting-l2", message=message, severity="warning"))
        return findings


def _describe(measurement: timing.Measurement) -> Message:
    """Raw times only: the referee does the statistics."""
    calls = [[(a.name, a.start, a.end) for a in call] for call in measurement.activities]
    return {
        "timer": measurement.timer,
        "spans_ms": measurement.spans_ms,
        "walls_ms": measurement.walls_ms,
        "calls": calls,
    }


def _dump(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [finding.model_dump() for finding in findings]
