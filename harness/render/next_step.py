"""Which of `sanitize` and `profile` an evaluation calls for."""

import re
from collections.abc import Iterator, Sequence

from harness.formats.text import one_line
from harness.model.result import Result

_ON_ANY_DEVICE = {"out-of-bounds-read", "out-of-bounds-write"}
_ON_A_GPU = {"gpu-fault", "wrong-when-timed", "nondeterministic", *_ON_ANY_DEVICE}
_FLOORS = 2  # a time is slow above this many floors, and one launch
_LAUNCH_MS = 0.003
_SLOWER = 0.9  # or below this speedup
_SHARED_FLAGS = re.compile(r" --(?:seed (?!0\b)\S+|timeout \S+|normalize-keys)")


def next_steps(group: Sequence[Result]) -> Iterator[str]:
    """For one solution's results: the smallest workload with a fault, and the slowest."""
    known = [result for result in group if result.replay]
    if faulty := list(filter(_has_fault, known)):
        smallest = min(faulty, key=lambda result: sorted(result.axes.values(), reverse=True))
        yield f"Next, for the kernel and line at fault: {_command('sanitize', smallest)}"
    elif slow := [result for result in known if _slowness(result) > 1]:
        yield f"Next, for what bounds the slowest workload: {_command('profile', max(slow, key=_slowness))}"


def _has_fault(result: Result) -> bool:
    codes = {finding.code for finding in result.findings}
    telling = _ON_ANY_DEVICE if result.environment.device == "cpu" else _ON_A_GPU
    return result.verdict == "fail" and bool(codes & telling)


def _slowness(result: Result) -> float:
    """Above 1 if it is slow."""
    if not result.latency_ms or result.timer == "wall-clock":
        return 0
    by_floor = result.latency_ms / (_FLOORS * result.floor_ms + _LAUNCH_MS) if result.floor_ms else 0
    return max(by_floor, _SLOWER / result.speedup if result.speedup else 0)


def _command(name: str, result: Result) -> str:
    """Its replay command, less the judge's settings."""
    selection, seed, settings = str(result.replay).removeprefix("harness evaluate").rpartition(" --seed ")
    return one_line(f"harness {name}{selection}{''.join(_SHARED_FLAGS.findall(seed + settings))}")
