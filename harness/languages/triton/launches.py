"""Finds the Triton launches that a call would make, or that an exception came from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch.overrides import TorchFunctionMode
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from harness.languages import frames
from harness.languages.forks import Died, in_forks
from harness.languages.triton import autotuning, journal
from harness.languages.triton.compile_for import compile_choices
from harness.languages.triton.interpreter import patch
from harness.languages.triton.journal import KernelLaunch
from harness.schema.device import Device


def preview(call: Callable[[], object], targets: list[str], device: Device) -> dict[str, Any]:
    """Compile what `call` launches, up to where its host code reads what a kernel might have written."""

    def work() -> dict[str, Any]:
        with _noting(execute=False) as choices:
            try:
                with _ReadsNothing(choices):
                    call()
            except (Exception, _ReadsNothing.Stop) as error:
                print(f"only the launches before this were compiled ahead of the call: {error!r}")
        return compile_choices(choices, targets, resources=True)

    found = in_forks([work])[0] if device.survives_fork else work()
    return {} if isinstance(found, Died) else found


class _ReadsNothing(TorchFunctionMode):
    _READS = ("item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__index__", "__float__")

    class Stop(BaseException):
        """It read a tensor's values after a launch that was not run."""

    def __init__(self, launched: list[Any]) -> None:
        self._launched = launched

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._launched and getattr(function, "__name__", None) in self._READS:
            raise self.Stop(f"a tensor's {function.__name__}")
        return function(*args, **kwargs or {})


@contextmanager
def record_launches(*, execute: bool = True) -> Iterator[list[KernelLaunch]]:
    """Note every Triton launch in the block. With `execute` off, kernels are noted and not run."""
    launches: list[KernelLaunch] = []
    with _noting(execute=execute) as choices:
        try:
            yield launches
        finally:
            launches += [launch for choice in choices for launch in choice]


@contextmanager
def _noting(*, execute: bool) -> Iterator[list[list[KernelLaunch]]]:
    patch()
    choices: list[list[KernelLaunch]] = []
    tuning = False

    def noting(run: Any) -> Any:
        def noted_run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if not tuning:
                choices.append([journal.launch_of(kernel, args, kwargs)])
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs) if execute or warmup else None

        return noted_run

    def tuned_run(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        nonlocal tuning
        choices.append(autotuning.alternatives(tuner, args, kwargs))
        tuning = True
        try:
            return usual_run(tuner, *args, **kwargs) if execute else None
        finally:
            tuning = False

    usual_run = Autotuner.run
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Autotuner, "run", tuned_run))
        for kind in (JITFunction, InterpretedFunction):
            stack.enter_context(mock.patch.object(kind, "run", noting(kind.run)))
        yield choices


def failed_choice(error: BaseException) -> list[KernelLaunch]:
    """The launch that raised `error`, or all that its autotuner had to choose from."""
    for frame in frames.passed(*frames.causes(error)):
        held = frame.f_locals
        launcher = next(iter(held.values()), None) if {"args", "kwargs"} <= held.keys() else None
        if isinstance(launcher, Autotuner):
            return autotuning.alternatives(launcher, held["args"], held["kwargs"])
        if isinstance(launcher, JITFunction | InterpretedFunction) and "grid" in held:
            return [journal.launch_of(launcher, held["args"], held["kwargs"])]
    return []
