"""What a Bench keeps from one use to the next. Quick to import, so that a run's processes start early."""

from __future__ import annotations

import copy
import os
import site
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING

from harness.engine import cancelling
from harness.schema.errors import InputError, as_input_errors

if TYPE_CHECKING:
    from harness.dataset.load import Dataset
    from harness.engine.backends import Backend
    from harness.files.reading import AnyPath
    from harness.schema.job import Job
    from harness.schema.result import Outcome

Progress = Callable[[int, int, str], object]


class Engine:
    def __init__(
        self,
        dataset: AnyPath | None,
        devices: Sequence[str],
        ray: str | None,
        on_progress: Progress | None,
        on: str | None = None,
    ) -> None:
        if ray and on:
            raise InputError("--on and --ray each name a place to run", remedy="Give one of them.")
        if ray and list(devices) not in ([], ["cpu"], ["cuda"]):
            remedy = "Give --device cpu or --device cuda, or leave it out."
            raise InputError("with --ray the cluster chooses among its devices", remedy=remedy)
        self.ray = ray
        self.via = ["--ray", ray] if ray else ["--on", on] if on else []  # empty on this machine
        self.on_progress = on_progress or (lambda *_: None)
        self.told: set[str] = set()  # notices, each of which is given once
        self._dataset, self._folder = dataset, os.getcwd()
        self._devices, self._on = devices, on
        self._changed = threading.Condition()  # guards the backend's opening and closing, and these two
        self._users: Counter[int] = Counter()  # by thread, the calls that it is in
        self._running: set[int] = set()  # threads
        self._backend: Backend | None = None
        self._opened_in: object = None
        if devices and not self.via:
            _ = self.backend  # refuses a wrong device

    @property
    def backend(self) -> Backend:
        with self._changed:
            if not self._backend:
                self._backend = self._open_backend()
                self._opened_in = surroundings()
            return self._backend

    @property
    def devices(self) -> Sequence[str]:
        """This machine's."""
        from harness.engine.gpu.devices import choose_devices

        return choose_devices(self._devices)

    @property
    def has_one_device(self) -> bool:
        """Whether all jobs are sure to run on the same, wherever it is."""
        from harness.engine.gpu.devices import device_names

        named = set(device_names(self._devices))
        return not self.ray and len(named) < 2 and "all" not in named

    @contextmanager
    def turn(self) -> Iterator[None]:
        """With processes that were started as a new Bench would start them. Elsewhere, one use at a time."""
        own = Counter([threading.get_ident()])
        with as_input_errors():
            with self._changed:
                while self._users and not own & self._users and (self.via or self._is_outdated()):
                    self._changed.wait(cancelling.POLL_S)
                    cancelling.check()
                if not self._users and self._is_outdated():
                    self.close()
                self._users += own
            try:
                yield
            finally:
                with self._changed:
                    self._users -= own
                    self._changed.notify_all()

    def start(self, solutions: int) -> None:
        """Have processes get ready for so many, without waiting. No other machine is asked for yet."""
        if threading.get_ident() in self._running:
            remedy = "Call it once the run has ended, or from another thread."
            raise InputError("a Bench cannot start a run from a callback of its own run", remedy=remedy)
        if self._backend or not self.via:
            self.backend.start(solutions)

    @contextmanager
    def run(self, jobs: Sequence[Job], deadline: float) -> Iterator[Iterator[tuple[Job, Outcome]]]:
        """Leaving the block stops the jobs in hand."""
        self.start(0)
        _ = self.backend.device  # ssh may ask for a password now, which a progress bar would hide
        self._running.add(thread := threading.get_ident())
        try:
            with closing(self.backend.run(jobs, deadline)) as outcomes:
                yield outcomes
        finally:
            self._running.remove(thread)

    @contextmanager
    def beside(self, devices: Sequence[str]) -> Iterator[Engine]:
        """One on other devices of the same machine."""
        other = copy.copy(self)
        backend = other._backend = self.backend.beside(devices)
        with nullcontext() if backend is self._backend else closing(backend):
            yield other

    def dataset(self, named: str | None) -> Dataset:
        """Read again each time, since it may have changed. The Bench's own stays where it was named."""
        from harness.dataset.load import open_dataset

        given = self._dataset if named is None else named
        spec = None if given is None else os.fspath(given)
        moved = named is None and os.getcwd() != self._folder
        if moved and spec and spec != "bundled" and not spec.startswith(("hf:", "~")):
            spec = os.path.join(self._folder, spec)
        return open_dataset(spec)

    def close(self) -> None:
        """Once the calls of other threads have ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._users.keys() <= {threading.get_ident()})
            backend, self._backend = self._backend, None
            if backend:
                backend.close()

    def _is_outdated(self) -> bool:
        return bool(self._backend) and not self._on and self._opened_in != surroundings()

    def _open_backend(self) -> Backend:
        if self.ray:
            from harness.engine.backends.ray import RayBackend

            return RayBackend(self.ray, *self._devices)
        if self._on:
            from harness.engine.backends.remote.client import open_remote

            return open_remote(self._on, self._devices)
        if find_spec("fcntl") is None:
            remedy = "Use WSL, or a Linux machine through --on or --ray. Commands that run nothing work here."
            raise InputError("running a kernel needs Linux", remedy=remedy)
        from harness.engine.backends.local import LocalBackend
        from harness.engine.gpu.devices import choose_devices

        return LocalBackend(choose_devices(self._devices))


def surroundings() -> object:
    """What a process takes over as it starts. Installing a package changes its folder's time."""
    from harness.engine.gpu.devices import inherited

    sites = filter(os.path.isdir, [*site.getsitepackages(), site.getusersitepackages()])
    return inherited(), os.getcwd(), [os.stat(folder).st_mtime_ns for folder in sites]
