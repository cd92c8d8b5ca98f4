"""The candidate processes of one referee. No torch or pydantic here: they start while those load."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

from harness.process.child import Child

_START_TIMEOUT_S = 300


class Process:
    """One candidate's process and the file that tensors cross in."""

    def __init__(self, device: str, prefix: Sequence[str] = ()) -> None:
        self.descriptor = _anonymous_file()
        arguments = [str(self.descriptor), device]
        self.child = Child("harness.candidate.main", arguments, descriptors=[self.descriptor], prefix=prefix)
        self.arena: Any = None  # mapped on first use
        self.built = False
        self.build_failure: Any = None  # remembered, so that a bad build is not tried on every workload
        self._ready = False

    def begin(self) -> None:
        """Let it take the GPU."""
        self.child.send({})

    def wait_until_ready(self) -> None:
        if not self._ready:
            self.child.receive(_START_TIMEOUT_S)
            self.child.take_log()  # libraries' notices, not the solution's
            self._ready = True

    def close(self) -> None:
        self.child.close()
        if self.arena:
            self.arena.close()
        os.close(self.descriptor)


class Roster:
    """Keeps a solution's process warm from one workload to the next."""

    def __init__(self, device: str, spares: int) -> None:
        self._device = device
        self.spares = [Process(device) for _ in range(spares)]
        self._assigned: dict[str, Process] = {}  # least recently used first

    def begin(self, spares: int, most: int) -> None:
        """Now it is known how many processes are wanted at first, and how many may be kept."""
        self._most = most
        self.spares += [Process(self._device) for _ in range(spares - len(self.spares))]
        for process in self.spares:
            process.begin()

    def process_for(self, key: str, prefix: Sequence[str]) -> Process:
        if (
            key in self._assigned
            and self._assigned[key].child.closed
            and not self._assigned[key].build_failure
        ):
            self.retire(key)
        process = self._assigned.pop(key, None) or (self.spares.pop() if self.spares and not prefix else None)
        if process is None:
            process = Process(self._device, prefix)
            process.begin()
        self._assigned[key] = process
        if len(self._assigned) > self._most:
            self.retire(next(iter(self._assigned)))
        return process

    def retire(self, key: str) -> None:
        if process := self._assigned.pop(key, None):
            process.close()


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, not capped in a container
        return os.memfd_create("harness-tensors")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
