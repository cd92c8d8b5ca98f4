"""How many workers share a device, and which jobs each takes next. No process or thread is started here."""

from __future__ import annotations

import math
import os
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from harness.engine.gpu.devices import free_bytes
from harness.schema.errors import InputError

if TYPE_CHECKING:
    from harness.schema.device import Device
    from harness.schema.job import Job

_MOST_LANES = 8  # more would only wait for the lease
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_SHARE_OF_FREE = 0.8
_PROCESS_BYTES = {True: 1 << 30, False: 1 << 28}  # with a CUDA context, and forked on a CPU
_UNKNOWN_SHARE = 1 / 4
_STINTS_TO_REPAY = 6


def most_lanes(devices: int) -> int:
    """On each. A lane keeps up to two cores busy, and with only one lane a hang would stop all."""
    if text := os.environ.get("HARNESS_LANES"):
        if not (text.isdecimal() and len(text) < 4 and int(text)):
            raise InputError(f"$HARNESS_LANES is {text!r}", remedy="Set it to a number from 1 to 999.")
        return int(text)
    return max(2, min(_MOST_LANES, _cores() // 2 // devices))


def _cores() -> int:
    """A container may see more than its quota lets it use, and starved lanes would run into timeouts."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # "max" is no quota
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(cores, quota // period)
    return cores


def room_bytes(device: Device, devices: int) -> float:
    """What its lanes may take in all, of its own memory and of the host's."""
    import psutil

    host = psutil.virtual_memory().available / devices
    return _SHARE_OF_FREE * (min(host, free_bytes(device)) if device.is_gpu else host)


@dataclass(eq=False)
class Stint:
    """Jobs for the same solutions. One lane of a device takes them all, so its processes stay warm."""

    jobs: deque[Job] = field(default_factory=deque)
    places: set[int] = field(default_factory=set)  # the devices that are at it, by number
    alone: bool = False  # it has run out of memory beside others

    def share(self, device: Device, room: float) -> float:
        """Of that room. A guess, since only its tensors are known."""
        from harness.dataset.sizes import tensor_bytes

        job = self.jobs[0]
        if self.alone:
            return math.inf
        if job.definition.is_draft:
            return _UNKNOWN_SHARE
        copies = job.settings.trials * (2 + 3 * len(job.entrants))
        tensors = max(tensor_bytes(job.definition, one.workload) for one in self.jobs)
        return ((1 + len(job.entrants)) * _PROCESS_BYTES[device.is_gpu] + copies * tensors) / max(room, 1)


class Backlog:
    """What is left of one run."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        found: dict[tuple[object, ...], Stint] = {}
        for job in jobs:
            key = job.definition.name, *(f"{s.digest} {s.name}" for s in job.solutions)
            found.setdefault(key, Stint()).jobs.append(job)
        self.waiting = deque(found.values())
        self.begun: list[Stint] = []
        # A lane takes seconds to start, which a few solutions for each of a few definitions do not repay.
        self.width = max([1, len(found) // _STINTS_TO_REPAY, *Counter(key[0] for key in found).values()])

    def offer(self, place: int) -> Stint | None:
        """For another lane of that device: a new stint, or the longest that other devices are at."""
        if sum(place in stint.places for stint in self.begun) >= self.width:
            return None
        if self.waiting:
            return self.waiting[0]
        shared = (stint for stint in self.begun if stint.jobs and place not in stint.places)
        return max(shared, key=lambda stint: len(stint.jobs), default=None)

    def begin(self, stint: Stint, place: int) -> Job:
        if not stint.places:
            self.waiting.remove(stint)
            self.begun.append(stint)
        stint.places.add(place)
        return stint.jobs.popleft()

    def leave(self, stint: Stint, place: int) -> None:
        stint.places.remove(place)
        if not stint.places:
            self.begun.remove(stint)
            if stint.jobs:
                self.waiting.appendleft(stint)
