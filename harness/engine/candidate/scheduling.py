"""How long this process has waited for a processor, which a busy machine adds to the time of any call."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class CpuUsage(NamedTuple):
    working_ms: float  # of the calling thread
    waiting_ms: float  # of all threads, ready to run; 0 where the system does not tell

    def unhindered_ms(self, span_ms: float, later: "CpuUsage") -> float:
        """What is left of a span between two readings. Threads may wait at once, but work is never lost."""
        waited_ms = max(0.0, later.waiting_ms - self.waiting_ms)
        return min(span_ms, max(span_ms - waited_ms, later.working_ms - self.working_ms))


def usage(*, ending: bool) -> CpuUsage:
    """The main thread is read nearest to the span, so that few waits from outside it are counted."""
    working_ms, waiting_ns = 1e3 * time.thread_time(), 0
    tasks = sorted(Path("/proc/self/task").glob("*"), key=lambda task: int(task.name), reverse=not ending)
    for task in tasks:
        with suppress(OSError):  # the thread has ended
            waiting_ns += int((task / "schedstat").read_bytes().split()[1])
    return CpuUsage(working_ms if ending else 1e3 * time.thread_time(), waiting_ns / 1e6)
