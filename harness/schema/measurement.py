"""Raw times, and which call each piece of GPU work belongs to. Needs no GPU and no torch."""

import functools
import statistics
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# On an idle GPU, queued work starts within microseconds. Another context's turn takes up to milliseconds.
_STALL_MS = 0.1
_STALLED_SHARE = 0.1
_CLOCK_DRIFT = 0.02  # a GPU's boost moves in steps of under 1%
# NVML's bits, by the names that nvidia-smi gives them.
THROTTLE_REASONS = {
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}


@dataclass(frozen=True)
class Clocks:
    """The lowest and the highest of some readings, and every reason that any of them gave."""

    sm_mhz: tuple[int, int]
    memory_mhz: tuple[int, int]
    throttle_reasons: list[str]

    def __or__(self, other: "Clocks") -> "Clocks":
        sm, memory = self.sm_mhz + other.sm_mhz, self.memory_mhz + other.memory_mhz
        reasons = sorted({*self.throttle_reasons, *other.throttle_reasons})
        return Clocks((min(sm), max(sm)), (min(memory), max(memory)), reasons)

    @property
    def moved(self) -> bool:
        return any(high > (1 + _CLOCK_DRIFT) * low for low, high in (self.sm_mhz, self.memory_mhz))

    @property
    def slowed_by(self) -> list[str]:
        """Heat or a weak supply. A power cap or a locked clock is how that GPU is meant to run."""
        return [reason for reason in self.throttle_reasons if reason.endswith("slowdown")]


class Activity(NamedTuple):
    """A kernel, copy or fill. Times are nanoseconds."""

    name: str
    start: int
    end: int
    stream: int = 0
    launched: int = 0  # when the host asked for it, by `Tracer.now`
    registers: int = 0  # of a kernel, per thread
    queued: int = 0  # when that request returned


@dataclass
class Measurement:
    """One run of timed calls."""

    timer: str
    spans_ms: list[float] = field(default_factory=list)
    walls_ms: list[float] = field(default_factory=list)
    activities: list[list[Activity]] = field(default_factory=list)  # per call; CUPTI only
    late: list[Activity] = field(default_factory=list)  # launched after the call had returned
    stream: int | None = None  # the caller's
    stalls_ms: list[float] = field(
        default_factory=list
    )  # before each call, how long our own work was held up
    clocks: Clocks | None = None  # before and after, as the referee read them

    @property
    def disturbed(self) -> bool:
        """Whether another program had the GPU. Unlike a list of processes, this holds in a container."""
        stalled = sum(stall > _STALL_MS for stall in self.stalls_ms)
        return stalled >= max(2, _STALLED_SHARE * len(self.stalls_ms))

    @property
    def uses_other_streams(self) -> bool:
        return any(activity.stream != self.stream for call in self.activities for activity in call)

    @property
    def in_single_file(self) -> bool:
        """Whether the calls were seen to use one stream and no graph, so that one queue served as many."""
        one_by_one = all(
            len({activity.launched for activity in call}) == len(call) for call in self.activities
        )
        return bool(self.activities) and one_by_one and not self.uses_other_streams

    @property
    def median_ms(self) -> float:
        return statistics.median(self.spans_ms)

    @property
    def activity_sets(self) -> set[frozenset[str]]:
        return {frozenset(activity.name for activity in call) for call in self.activities}


def clocks_over(measurements: Iterable[Measurement]) -> Clocks | None:
    known = [measurement.clocks for measurement in measurements if measurement.clocks]
    return functools.reduce(Clocks.__or__, known) if known else None


def attribute(activities: Sequence[Activity], windows: Sequence[tuple[int, int, int]]) -> Measurement:
    """Work belongs to the call that launched it. A window is when a call began, returned and was done."""
    measurement = Measurement("cupti", activities=[[] for _ in windows])
    starts = [start for start, _, _ in windows]
    for activity in activities:
        index = bisect_right(starts, activity.launched) - 1
        if index < 0:
            measurement.stream = activity.stream  # the first flush
        elif activity.launched <= windows[index][1]:
            measurement.activities[index].append(activity)
        elif activity.launched <= windows[index][2]:
            measurement.late.append(activity)
    for (start, _, idle), work in zip(windows, measurement.activities, strict=True):
        measurement.walls_ms.append((idle - start) / 1e6)
        if work:  # a call with no activity has no span, rather than a span of zero
            measurement.spans_ms.append((max(a.end for a in work) - min(a.start for a in work)) / 1e6)
    measurement.stalls_ms = _stalls_ms(activities, windows, measurement.activities)
    return measurement


def _stalls_ms(
    activities: Sequence[Activity],
    windows: Sequence[tuple[int, int, int]],
    calls: Sequence[Sequence[Activity]],
) -> list[float]:
    """Before each call, the longest that the timer's own work stood queued with nothing of ours running."""
    # The two clocks drift apart, but the host never saw work end before it did.
    lags = [
        done - max(a.end for a in work) for (_, _, done), work in zip(windows, calls, strict=True) if work
    ]
    lag, ends = min([0, *lags]), [done for _, _, done in windows]
    stalls, busy_until = [0.0] * len(windows), 0
    for activity in activities:
        index = bisect_right(ends, activity.launched)
        if (
            0 < index < len(windows) and activity.launched < windows[index][0]
        ):  # the first waits for a context
            stall = min(activity.start + lag - activity.queued, activity.start - busy_until)
            stalls[index] = max(stalls[index], stall / 1e6)
        busy_until = max(busy_until, activity.end)
    return stalls[1:]


class Unordered(NamedTuple):
    """Names of a call's work on other streams than the caller's."""

    early: list[str]  # it does not wait for the caller's stream
    unjoined: list[str]  # nothing waits for it


def unordered(
    activities: Sequence[Activity], start: int, end: int, waits: Callable[[int, int], bool]
) -> Unordered:
    """Work launched from `start` to `end` on another stream, that ran outside the first and last activity."""
    hold, marker = activities[0], activities[-1]
    aside = [a for a in activities if start <= a.launched <= end and a.stream != hold.stream]
    early = [a for a in aside if a.start < hold.end - 1000]
    late = [a for a in aside if a.end > marker.end]
    forgotten = [a for a in early[-1:] if not waits(a.launched, end)]
    return Unordered([a.name for a in early], [a.name for a in late or forgotten])
