"""Runs a failed solution again as if on the contest's GPU. To fail the same way is its own fault."""

import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from io import StringIO
from types import FrameType
from typing import Any, NamedTuple

from harness.languages import frames, is_solution_module, mock_gpu, no_gpu
from harness.languages.forks import Died, in_forks
from harness.languages.triton import runtime
from harness.schema.device import Device
from harness.schema.failure import BuildError


class _Place(NamedTuple):
    kind: str
    stack: tuple[tuple[str, str, int], ...]  # the solution's own frames: module, function and line
    raiser: tuple[str, str] | None  # module and function
    text: str  # only compared, and only where compiled code leaves no frame of the solution's


_known: dict[_Place, bool] = {}  # a sweep meets the same failure on every workload


def depends_on_machine(error: BaseException, device: Device, again: Callable[[], object]) -> bool:
    """`again` builds the solution and calls it. `error` is what that raised before."""
    place = _place(error)
    refused = not frames.from_compiled_code(error) and is_solution_module(frames.modules(error)[-1])

    def attempt(setting: Callable[[], AbstractContextManager]) -> _Place | Died | None:
        def run() -> _Place | None:
            _forget_build(error)
            with _afresh(device):
                try:
                    with setting():
                        again()
                except BaseException as second:
                    return _place(second)
            return None

        return in_forks([run])[0] if device.survives_fork else run()

    if place not in _known:
        if not device.is_gpu and refused and in_forks([lambda: _swallows_gpu_error(again, device)]) == [True]:
            _known[place] = True
        else:
            moved = attempt(mock_gpu.on_another_gpu if device.is_gpu else mock_gpu.on_a_cpu)
            # The mock may give out before the fault. A refusal, though, often follows the GPU's branch.
            passed = moved != place and (refused or not _is_earlier(moved, place))
            # A failure that comes and goes by itself proves nothing. A compiler's does not, and is slow.
            steady = any(isinstance(link, subprocess.CalledProcessError) for link in frames.causes(error))
            _known[place] = passed and (steady or attempt(nullcontext) == place)
    _forget_build(error)
    return _known[place]


def _is_earlier(one: _Place | Died | None, other: _Place) -> bool:
    if not isinstance(one, _Place):
        return False
    for first, second in zip(one.stack, other.stack, strict=False):
        if first != second:
            return first[2] < second[2] if first[:2] == second[:2] else first[1] == "<module>"
    return False


def _swallows_gpu_error(again: Callable[[], object], device: Device) -> bool:
    """As in `try: extension = load_inline(...)`, with a refusal later for want of it. Run it in a fork."""
    met: list[BaseException] = []

    def trace(frame: FrameType, event: str, value: Any) -> Any:
        if event == "exception":
            met.append(value[1].with_traceback(value[2]))
        frame.f_trace_lines = False
        return trace if is_solution_module(frames.module_of(frame)) else None

    with _afresh(device):
        sys.settrace(trace)
        with suppress(BaseException):
            again()
        sys.settrace(None)
    return any(map(no_gpu.limitation, met))


def _forget_build(error: BaseException) -> None:
    """torch takes an extension for built once it has tried, and would next fail to find its library."""
    for frame in frames.passed(error):
        if frame.f_code.co_name == "_jit_compile" and (
            built := frame.f_globals.get("JIT_EXTENSION_VERSIONER")
        ):
            built.entries.pop(frame.f_locals["name"], None)


@contextmanager
def _afresh(device: Device) -> Iterator[None]:
    """The solution is imported again, since it may have looked at the machine on import."""
    quick = runtime.skipping_interpreted_launches() if device.interprets else nullcontext()
    own = {name: sys.modules.pop(name) for name in list(sys.modules) if is_solution_module(name)}
    try:
        with quick, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            yield
    finally:
        for name in list(filter(is_solution_module, sys.modules)):
            del sys.modules[name]
        sys.modules.update(own)


def _place(error: BaseException) -> _Place:
    if isinstance(error, BuildError) and error.__cause__:
        error = error.__cause__
    passed = [
        (module, frame.f_code.co_name, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frames.within(module := frames.module_of(frame), "harness", "torch.overrides")
    ]
    own = tuple(step for step in passed if is_solution_module(step[0]))
    return _Place(type(error).__name__, own, passed[-1][:2] if passed else None, "" if own else str(error))
