"""The candidate processes of one referee. No torch or pydantic here: they start while those load."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from harness.engine.candidate import main as candidate
from harness.engine.gpu import lease
from harness.engine.process.child import Child, ChildDied, ChildTimeout, anonymous_file
from harness.engine.process.fork_server import Fork, ForkServer
from harness.sandbox.caps import Meter
from harness.sandbox.folders import Folder
from harness.sandbox.policy import inherited
from harness.schema import MOST_ENTRANTS
from harness.schema.device import Device

_START_TIMEOUT_S = 300
_MOST_UNFORKED = 2
_ARENA_BYTES = 1 << 38  # a confined process could not make it grow
# The driver makes and ends such a context in under half the time, and makes only one at a time.
_ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}

origins: dict[str, str] = {}  # those of the job in hand


class Process:
    """One candidate's process and the file that tensors cross in."""

    def __init__(
        self, device: Device, prefix: Sequence[str] = (), fork: Fork | None = None, *, one_queue: bool = False
    ) -> None:
        self.one_queue = one_queue  # to the GPU, so its streams would wait for each other
        self.descriptor = anonymous_file(_ARENA_BYTES)
        self._folder = Folder(policy) if (policy := inherited()) else None
        arguments = [device, str((self._folder and self._folder.path) or "")]
        self.child = Child(
            candidate.__name__,
            arguments,
            environment=_ONE_QUEUE if one_queue else None,
            descriptors=[self.descriptor],
            prefix=prefix,
            fork=fork,
        )
        self.arena: Any = None  # mapped on first use
        self.shares_memory = device.is_gpu and not prefix  # on the GPU, until that is seen to fail
        self.built = False
        self.dependencies: Any = None  # as it last reported them
        self.build_failure: Any = None  # remembered, so that a bad build is not tried on every workload
        self._ready = False

    def wait_until_ready(self) -> None:
        from harness.engine.candidate.requests import Done

        if not self._ready and not self.child.closed:
            with lease.lent():
                self.child.receive(_START_TIMEOUT_S, Done)
            self.child.take_log()  # libraries' notices, not the solution's
            self._ready = True

    def give_to(self, digest: str) -> str | None:
        """Hold it to the sandbox's caps. Gives the lasting folder of the solution with this digest."""
        if not self._folder:
            return None
        folder = self._folder.give_to(origins.get(digest, digest))
        self.child.excess = Meter(self.child.pid, [self.child.scratch, *filter(None, [folder])]).excess
        return folder

    def close(self) -> None:
        with lease.lent():  # the driver takes a while to end a context
            self.child.close()
        if self._folder:
            self._folder.close()
        if self.arena:
            self.arena.close()
        os.close(self.descriptor)


class ProcessPool:
    """Keeps a solution's process warm from one workload to the next."""

    def __init__(self, device: Device, spares: int) -> None:
        """On a CPU it forks this process, which must so far have done nothing but import."""
        self.device = device
        self._spares: list[Process] = []
        self._assigned: dict[str, Process] = {}  # least recently used first
        self._forks = False
        self._fork_server: ForkServer | None = None
        if device.survives_fork:  # there is no context to create meanwhile, so one import of torch serves all
            import harness.engine.candidate.server  # noqa: F401

            self._fork_server = ForkServer(candidate.__name__, copy=True)
        elif spares > _MOST_UNFORKED:  # it is ready no sooner than the first job, which then starts them
            self._fork_server, spares = ForkServer(candidate.__name__), 0
        self.reset(spares)

    def reset(self, spares: int, *, batch: bool = False) -> None:
        """Forget every solution, and have at least `spares` processes that have seen none."""
        self.retire(*self._assigned)
        self.fail_afresh: set[str] = set()  # the keys of solutions that have failed in a new process
        self.gpu_stays_busy = False  # waiting for another program did not help, so it is not tried again
        self._forks |= spares > _MOST_UNFORKED
        if batch and not self._fork_server:
            self._fork_server = ForkServer(candidate.__name__)
        self._spares += [self._new() for _ in range(min(spares, MOST_ENTRANTS) - len(self._spares))]

    def make_room(self, keys: Sequence[str], *, watched: bool) -> None:
        """Have a spare for each of a job's solutions that has no process, in place of the longest unused.

        If the job is `watched` for solutions that need more, those of a batch get one queue to the GPU.
        """
        missing = sum(key not in self._assigned for key in keys)
        others = [key for key in self._assigned if key not in keys]
        self.retire(*others[: max(len(keys) + len(others) - MOST_ENTRANTS, 0)])
        if self._fork_server and missing > len(self._spares):
            one_queue = watched and self.device.is_gpu and missing > _MOST_UNFORKED
            with lease.starting():
                self._spares += [self._new(one_queue=one_queue) for _ in range(missing - len(self._spares))]
                self.wait_for_spares()

    def process_for(self, key: str, prefix: Sequence[str], *, fresh: bool) -> Process:
        old = self._assigned.get(key)
        if old and ((old.child.closed and not old.build_failure) or (fresh and old.built)):
            self.retire(key)
        process = self._assigned.pop(key, None) or (None if prefix else self._spare())
        self._assigned[key] = process = process or self._new(prefix)
        self._forks = True
        if len(self._assigned) > MOST_ENTRANTS:
            self.retire(next(iter(self._assigned)))
        return process

    def wait_for_spares(self) -> None:
        for spare in self._spares:
            with suppress(ChildDied, ChildTimeout):
                spare.wait_until_ready()

    def _new(self, prefix: Sequence[str] = (), *, one_queue: bool = False) -> Process:
        """A command's first few processes may be all that it needs. More are worth a fork server."""
        if self._forks and not prefix and not self._fork_server:
            self._fork_server = ForkServer(candidate.__name__)
        if self._fork_server and self._fork_server.child.alive and not prefix:
            return Process(self.device, fork=self._fork_server.fork, one_queue=one_queue)
        return Process(self.device, prefix)

    def _spare(self) -> Process | None:
        while self._spares and not self._spares[-1].child.alive:  # no solution is to blame for that
            self._spares.pop().close()
        return self._spares.pop() if self._spares else None

    def retire(self, *keys: str) -> None:
        processes = [self._assigned.pop(key) for key in keys if key in self._assigned]
        for process in processes[1:]:  # the driver takes a while to end each, so all begin at once
            process.child.kill()
        for process in processes:
            process.close()
