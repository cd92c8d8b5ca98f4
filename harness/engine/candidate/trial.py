"""One set of inputs, and how a solution is called on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.candidate import guards, scheduling
from harness.engine.gpu import timing
from harness.judge.layouts import copy_of
from harness.judge.tensors import (
    Inputs,
    as_bits,
    as_bytes,
    is_host_value,
    poison,
    poisoned_maker,
    same_bits,
    torch_dtype,
)
from harness.languages.authored.flat_call import FlatCall
from harness.schema.device import Device
from harness.schema.failure import Failure
from harness.schema.measurement import Measurement
from harness.schema.result import Finding, Status

_SMALL_BYTES = 1 << 20  # a larger input is compared by itself, since a snapshot is one more copy


@dataclass(frozen=True)
class OutputSpec:
    name: str
    shape: Sequence[int] | None
    dtype: str
    most_elements: int  # anything larger is the wrong shape, and not worth sending


@dataclass(frozen=True)
class Program:
    function: Callable[..., object]
    destination_passing: bool
    device: Device
    fewest_outputs: int | None = None  # set where a wrong count is officially a wrong shape
    zeroed: bool = False  # destinations start as zeros, which a kernel may add to
    operator: FlatCall | None = None  # within `function`, where the reference is as its author wrote it

    def prepare(self, arguments: Sequence[object]) -> None:
        """Outside a call's time, a module gets its weights, and a backward pass its forward one."""
        if self.operator and isinstance(self.function, guards.OwnModes):
            self.function.around(self.operator.prepare, arguments)


class Trial:
    """Keeps pristine inputs apart from the copies that the solution sees, which stay at one address."""

    def __init__(self, program: Program, inputs: Inputs, specs: Sequence[OutputSpec]) -> None:
        self.program = program
        self.specs = specs
        self.pristine = inputs
        self.working = {name: copy_of(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        self.written: list[str] = []  # the inputs that the solution changes
        self.judged: list[Tensor] = []  # outputs of the checked call, which later calls should repeat
        self._buffers = [self._destination(spec) for spec in specs] if program.destination_passing else []
        self._poisoned = [
            poisoned_maker(spec.shape, torch_dtype(spec.dtype), program.device)
            for spec in specs
            if spec.shape is not None and not self._buffers
        ]
        self._arguments = (*self.working.values(), *(buffer.tensor for buffer in self._buffers))
        # A solution may rebind or reshape its arguments. These keep the memory and the form that they had.
        self._inputs = {name: x.detach() for name, x in self.working.items() if isinstance(x, Tensor)}
        self._destinations = [buffer.tensor.detach() for buffer in self._buffers]
        self._small = [n for n, x in self._inputs.items() if x.nbytes <= _SMALL_BYTES and x.is_contiguous()]
        self._snapshot = self._new_snapshot()
        self._disguises: dict[str, str] = {}  # by output
        self._returned: object = None
        self._overwritten = False  # since the last call

    def prepare(self) -> None:
        """Restore changed inputs, and poison wherever an output may land."""
        for name in self.written:
            self._restore(name)
        self._returned = None
        self.program.prepare(self._arguments)
        for buffer, destination in zip(self._buffers, self._destinations, strict=True):
            buffer.tensor.data = destination
            if self.program.zeroed:
                as_bits(destination).zero_()
            else:
                poison(destination)
        # The allocator hands freed blocks out again, and they may hold the last call's answer.
        blocks = [make() for make in self._poisoned]
        del blocks

    def call(self) -> None:
        self._returned = self.program.function(*self._arguments)

    def measure(self, calls: int, after: timing.Thunk) -> Measurement:
        """With no warm-up.

        A first call on overwritten inputs happens once, so no median can drop its waits for a processor.
        They are taken out of its span, where they would look like work that a repeat is spared.
        """
        readings: list[scheduling.CpuUsage] = []

        def before() -> None:
            self.prepare()
            if self._overwritten:
                readings.append(scheduling.usage(ending=False))

        def then() -> None:
            if self._overwritten:
                readings.append(scheduling.usage(ending=True))
                self._overwritten = False
            after()

        measurement = timing.measure(
            self.call, warmup=0, iterations=calls, before=before, after=then, device=self.program.device
        )
        if readings and measurement.spans_ms:
            measurement.spans_ms[0] = readings[0].unhindered_ms(measurement.spans_ms[0], readings[1])
        return measurement

    def tensor(self, name: str) -> Tensor:
        """An input, as the solution sees it."""
        return _tensor(self.working[name])

    @property
    def destinations(self) -> list[Tensor]:
        return [buffer.tensor for buffer in self._buffers]

    def call_watched(self) -> tuple[bool, bool]:
        """Call once. Did it leave a thread of its own at work, and did outputs change after it returned?"""
        self.prepare()
        self.program.device.synchronize()
        threads = guards.NewThreads()
        started = threads.during(self.call)
        try:
            self.program.device.synchronize()
            changed = guards.background_work(started, self.outputs(), self.program.device.synchronize)
        finally:
            threads.stop()
        return threads.worked_late, changed

    def forget_outputs(self) -> None:
        """What the last call returned, so that its memory is free while a reply is sent."""
        self._returned = None

    def overwrite(self, inputs: dict[str, Tensor]) -> None:
        """New values at the old addresses."""
        self.pristine, self.judged, self._overwritten = self.pristine | inputs, [], True
        for name in inputs:
            self._restore(name)
        self._snapshot = self._new_snapshot()

    def elsewhere(self) -> "Trial":
        """The same inputs in new tensors."""
        other = Trial(self.program, self.pristine, self.specs)
        other.written, other._overwritten = self.written, self._overwritten
        return other

    def outputs(self) -> list[Tensor]:
        """The last call's outputs, read as the official judge reads them."""
        values = self.destinations if self._buffers else guards.items(self._returned)
        fewest = self.program.fewest_outputs
        if self._returned is None and not self._buffers:
            raise _bad_return("None; if it fills trailing arguments, set destination_passing_style = true")
        if not (fewest or len(self.specs)) <= len(values) <= len(self.specs):
            names = ", ".join(spec.name for spec in self.specs)
            status: Status = "INCORRECT_SHAPE" if fewest else "RUNTIME_ERROR"
            raise _bad_return(f"{len(values)} value(s), but the outputs are ({names})", status)
        return [self._plain(spec, value) for spec, value in zip(self.specs, values, strict=False)]

    def side_effects(self, outputs: Sequence[Tensor], allowed: Sequence[str]) -> list[Finding]:
        """Writes outside the outputs. `allowed` are the inputs that the reference writes too."""
        untouched = self._snapshot.holds()
        cleared = [name for name in self._small if untouched and self._in_place(name)]
        self.written = [
            name
            for name, value in self.pristine.items()
            if isinstance(value, Tensor) and name not in cleared and not same_bits(value, self.tensor(name))
        ]
        guarded = [] if untouched else zip(self.specs, self._buffers, strict=False)
        findings = [buffer.overrun(spec.name) for spec, buffer in guarded]
        findings += [self._changed(name, outputs) for name in self.written if name not in allowed]
        findings += [self._aliased(spec.name, x) for spec, x in zip(self.specs, outputs, strict=False)]
        for name, what in self._disguises.items():
            message = f"the output is {what}, so it could put off work until after the timed call"
            findings.append(Finding(code="lazy-output", message=message, output=name, severity="warning"))
        return [finding for finding in findings if finding]

    def _new_snapshot(self) -> guards.TensorSnapshot:
        """Of the small inputs and the destinations' margins, which an ordinary call leaves alone."""
        margins = [margin for buffer in self._buffers for margin in buffer.margins]
        return guards.TensorSnapshot([*(self._inputs[name] for name in self._small), *margins])

    def _in_place(self, name: str) -> bool:
        """Whether the solution's argument still has the memory and the form that it was given."""
        given, argument = self._inputs[name], self.tensor(name)
        return given.dtype == argument.dtype and given.is_set_to(argument)

    def _restore(self, name: str) -> None:
        self.tensor(name).data = self._inputs[name].copy_(_tensor(self.pristine[name]))

    def _changed(self, name: str, outputs: Sequence[Tensor]) -> Finding:
        value = self.tensor(name)
        for spec, output in zip(self.specs, outputs, strict=False):
            aliased = not output.is_meta and _memory(output) == _memory(value)
            # Zeros in both show no more than that the input was wiped.
            if aliased or (same_bits(output, value) and ("state" in name or as_bytes(value).any())):
                message = f"input {name!r} is updated in place and returned as {spec.name!r}"
                return Finding(code="in-place-output", message=message, output=spec.name, severity="warning")
        return Finding(code="changed-input", message=f"the call changed its input {name!r}")

    def _aliased(self, name: str, output: Tensor) -> Finding | None:
        """The referee drops it where the reference returns a view too."""
        memory = _memory(output) if output.numel() and not output.is_meta else None
        for source, x in self._inputs.items():
            if source not in self.written and _memory(x) == memory:
                message = f"it is a view of the input {source!r}, where the reference makes a copy"
                return Finding(code="aliased-output", message=message, output=name, severity="warning")
        return None

    def _destination(self, spec: OutputSpec) -> guards.GuardedBuffer:
        if spec.shape is None:
            message = (
                f"{spec.name!r} is a plain number and must be returned: set destination_passing_style = false"
            )
            raise Failure("bad-return", message, official="RUNTIME_ERROR", output=spec.name)
        return guards.GuardedBuffer(spec.shape, torch_dtype(spec.dtype), self.program.device)

    def _plain(self, spec: OutputSpec, value: object) -> Tensor:
        if type(value) is not Tensor and is_host_value(value):
            value = torch.tensor(value, dtype=torch_dtype(spec.dtype), device=self.program.device)
        if not isinstance(value, Tensor):
            # The contest tries to convert anything, and may manage a list or another library's array.
            status: Status | None = (
                "RUNTIME_ERROR" if value is None or isinstance(value, dict | str) else None
            )
            raise _bad_return(f"a {type(value).__name__} for {spec.name!r}, not a tensor or a number", status)
        if (plain := guards.bare(value)) is None:
            message = "the output has no dense data of its own, so its work could be put off until it is read"
            raise Failure("lazy-output", message, output=spec.name, replace=True)
        function = self.program.function
        if what := guards.disguise(value):
            self._disguises[spec.name] = what
        elif isinstance(function, guards.OwnModes) and function.unusual:
            self._disguises[spec.name] = "under a torch mode that the solution left active"
        if plain.numel() > spec.most_elements or plain.dtype.is_complex:
            return torch.empty(plain.shape, dtype=plain.dtype, device="meta")
        plain = plain.resolve_neg() if plain.is_neg() else plain  # a timed run asks after every call
        return plain if plain.is_cuda and self.program.device.is_gpu else plain.to(self.program.device)


def _bad_return(what: str, official: Status | None = "RUNTIME_ERROR") -> Failure:
    return Failure("bad-return", f"the call returned {what}", official=official, replace=official is None)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensor(value: object) -> Tensor:
    assert isinstance(value, Tensor)
    return value
