"""The requests that a candidate's process answers. It never sees an expected value.

A request is a model, and its `answer` runs in that process. The return annotation is the reply's type.
"""

from abc import abstractmethod
from typing import Generic, TypeVar

from pydantic import BaseModel
from torch import Tensor

from harness import languages
from harness.engine.candidate import guards
from harness.engine.candidate.origins import Origins
from harness.engine.candidate.timed_outputs import TimedOutputs
from harness.engine.candidate.trial import OutputSpec, Program, Trial
from harness.engine.gpu import timing
from harness.engine.process.arena import Arena
from harness.engine.process.ipc import open_ipc_buffer
from harness.formats import format_of
from harness.judge.layouts import with_layouts
from harness.judge.tensors import Inputs, tiled
from harness.languages.authored.flat_call import operator_in
from harness.languages.triton import journal
from harness.schema.definition import Definition
from harness.schema.device import Device
from harness.schema.failure import Failure
from harness.schema.measurement import Measurement
from harness.schema.result import Finding
from harness.schema.settings import Settings
from harness.schema.solution import Solution
from harness.schema.workload import InputLayout

_CPU_BUDGET_S = 0.25  # an interpreted kernel takes seconds, and its wall time ranks nothing
_UNTIMED_CALLS = 6  # the official timer's own, before the warm-ups
_WATCHED_BYTES = 128 << 20


class Session:
    """What the process keeps between requests."""

    program: Program
    arena: Arena
    unread: timing.Unread

    def __init__(self, device: Device) -> None:
        self.device = device
        self.solution: Solution | None = None
        self.trials: list[Trial] = []
        self.left_thread = False
        self.origins: Origins | None = None  # of the first trial's outputs, once asked
        self.persisting_bytes = timing.persisting_l2_bytes() if device.is_gpu else 0


class Done(BaseModel, arbitrary_types_allowed=True):
    """The base of every reply. Tensors cross in the arena."""


Reply = TypeVar("Reply", bound=Done)


class Request(BaseModel, Generic[Reply], arbitrary_types_allowed=True):
    @abstractmethod
    def answer(self, session: Session) -> Reply: ...


class Failed(Done):
    """Any request's reply."""

    failure: Failure


class Build(Request[Done]):
    solution: Solution
    definition: Definition
    fewest_outputs: int | None

    def answer(self, session: Session) -> Done:
        session.solution = self.solution
        guards.allow_labels()
        function = guards.OwnModes(languages.build(self.solution, self.definition, session.device))
        passing = self.solution.spec.destination_passing_style
        fewest = None if passing else self.fewest_outputs
        zeroed = format_of(self.definition).zeroed_outputs
        session.program = Program(function, passing, session.device, fewest, zeroed, operator_in(function))
        return Done()


class Shared(Done):
    opened: bool


class Share(Request[Shared]):
    """From now on, tensors cross in this IPC buffer of the referee's, if it can be opened."""

    handle: str
    size: int

    def answer(self, session: Session) -> Shared:
        buffer = open_ipc_buffer(self.handle, self.size) if session.arena.device.is_gpu else None
        if buffer:
            session.arena.use(buffer)
        return Shared(opened=bool(buffer))


class Load(Request[Done]):
    """Add a trial. Inputs that are left out are the same as the first trial's."""

    inputs: Inputs
    outputs: list[OutputSpec]
    layouts: dict[str, InputLayout] = {}  # by input

    def answer(self, session: Session) -> Done:
        first = session.trials[0].pristine if session.trials else {}
        session.trials.append(
            Trial(session.program, first | with_layouts(self.inputs, self.layouts), self.outputs)
        )
        return Done()


class Called(Done):
    outputs: list[Tensor]
    written: list[Tensor]  # the writable inputs
    left_thread: bool
    findings: list[Finding]


class Call(Request[Called]):
    """One checked call."""

    index: int
    writable: list[str]

    def answer(self, session: Session) -> Called:
        trial = session.trials[self.index]
        left_thread, changed_later = trial.call_watched()
        # One call may start a library's threads; one at work after every call is doing the call's work.
        if changed_later or (left_thread and session.left_thread):
            message = "a thread was still working when the call returned; its work would not be timed"
            raise Failure("background-thread", message, replace=True)
        session.left_thread = left_thread
        outputs = trial.outputs()
        findings = trial.side_effects(outputs, self.writable)
        trial.judged = [output.clone() for output in outputs]
        trial.forget_outputs()
        written = [trial.tensor(name) for name in self.writable]
        return Called(outputs=trial.judged, written=written, left_thread=left_thread, findings=findings)


def warmup_calls(settings: Settings, device: Device) -> int:
    return _UNTIMED_CALLS + settings.warmup if device.is_gpu else 0


class Ran(Done):
    differing: int
    kept: list[tuple[int, list[Tensor]]]  # some calls' numbers and outputs
    findings: list[Finding]
    interpreted: bool  # so the time is that of Triton's interpreter


class Time(Request[Ran]):
    """A run of timed calls. `ReadTimes` follows it."""

    index: int
    settings: Settings
    sample: int | None  # a call to keep
    writable: list[str]

    def answer(self, session: Session) -> Ran:
        trial, device = session.trials[self.index], session.device
        room_bytes = _WATCHED_BYTES if device.is_gpu else 0
        timed = TimedOutputs(trial, self.sample, self.settings.iterations, room_bytes)
        session.unread = timing.run_timed(
            trial.call,
            warmup=warmup_calls(self.settings, device),
            iterations=self.settings.iterations,
            before=trial.prepare,
            after=timed.look,
            device=device,
            cpu_budget_s=_CPU_BUDGET_S,
        )
        timed.finish()
        findings = trial.side_effects(trial.outputs(), self.writable)
        trial.forget_outputs()
        return Ran(
            differing=timed.differing,
            kept=list(dict(timed.kept.values()).items()),
            findings=findings,
            interpreted=device.interprets and journal.current.ran,
        )


class Noticed(Done):
    findings: list[Finding]


class Timed(Noticed):
    measurement: Measurement  # raw times only: the referee does the statistics


class ReadTimes(Request[Timed]):
    """It leaves the GPU alone, so another solution may be timed meanwhile."""

    def answer(self, session: Session) -> Timed:
        measurement, findings = session.unread(), []
        if measurement.late:
            message = "GPU work was launched by another thread after the call had returned"
            findings.append(Finding(code="background-thread", message=message))
        if session.device.is_gpu and timing.persisting_l2_bytes() != session.persisting_bytes:
            message = (
                "the solution sets L2 aside for persisting lines; they were evicted before each timed call"
            )
            findings.append(Finding(code="persisting-l2", message=message, severity="warning"))
        return Timed(measurement=measurement, findings=findings)


class CheckStreams(Request[Noticed]):
    """Work that nothing waits for is at fault. Work that only starts early may need no input."""

    index: int

    def answer(self, session: Session) -> Noticed:
        trial = session.trials[self.index]
        trial.prepare()
        early, unjoined = timing.unordered_work(trial.call)
        trial.forget_outputs()
        if unjoined:
            message = (
                "work ran on another stream without being ordered with the caller's; "
                "make that stream wait for the current one first, and the current one wait for it after"
            )
            return Noticed(findings=[Finding(code="side-stream", message=message)])
        message = (
            "work on another stream does not wait for the caller's, which is a race if it reads an input"
        )
        return Noticed(
            findings=[Finding(code="side-stream", message=message, severity="warning")] if early else []
        )


class Audited(Done):
    outputs: list[Tensor]  # of the first call
    measurement: Measurement


class AuditCall(Request[Audited]):
    """Overwrite the first trial's inputs, and time the first call on them and then repeats of it."""

    inputs: dict[str, Tensor]
    repeats: int
    anew: bool  # the calls get copies, at other addresses

    def answer(self, session: Session) -> Audited:
        trial = session.trials[0]
        trial.overwrite(self.inputs)
        trial = trial.elsewhere() if self.anew else trial
        first: list[Tensor] = []

        def keep_first() -> None:
            if not first:
                first.extend(output.clone() for output in trial.outputs())

        measurement = trial.measure(1 + self.repeats, keep_first)
        trial.forget_outputs()
        if session.origins and self.inputs:
            session.origins.after_other_inputs()
        return Audited(outputs=first, measurement=measurement)


class Held(Done):
    missing: list[str] = []  # the reference's weights that its module lacks
    guessed: list[str] = []
    others: list[str] = []  # its attributes with tensors of its own


class HeldWeights(Request[Held]):
    def answer(self, session: Session) -> Held:
        if not (weights := session.program.operator and session.program.operator.weights):
            return Held()
        return Held(missing=weights.missing, guessed=weights.guessed, others=list(weights.others()))


class Sampled(Done):
    draws: list[Tensor]


class Sample(Request[Sampled]):
    """Call a sampler on the first trial's batch, repeated `tiles` times along its first axis."""

    tiles: int
    calls: int

    def answer(self, session: Session) -> Sampled:
        first = session.trials[0]
        spec = first.specs[0]
        shape = [spec.shape[0] * self.tiles, *spec.shape[1:]] if spec.shape else spec.shape
        output = OutputSpec(spec.name, shape, spec.dtype, spec.most_elements * self.tiles)
        trial = Trial(session.program, tiled(first.pristine, self.tiles), [output])
        trial.written = first.written
        draws = []
        for _ in range(self.calls):
            trial.prepare()
            trial.call()
            session.device.synchronize()
            draws.append(trial.outputs()[0].clone())
        return Sampled(draws=draws)


class Release(Request[Done]):
    def answer(self, session: Session) -> Done:
        session.trials.clear()
        session.left_thread, session.origins = False, None
        journal.clear()
        session.device.release_memory()
        return Done()


REQUESTS: tuple[type[Request], ...] = (
    Build,
    Share,
    Load,
    Call,
    Time,
    ReadTimes,
    CheckStreams,
    AuditCall,
    HeldWeights,
    Sample,
    Release,
)
