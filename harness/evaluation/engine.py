"""What a Bench keeps from one use to the next. Quick to import, so that a run's processes start early."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from harness.formats.errors import InputError

if TYPE_CHECKING:
    from harness.backends import Backend
    from harness.dataset.load import Dataset
    from harness.formats.files import AnyPath

Progress = Callable[[int, int, str], object]


class Engine:
    def __init__(
        self, dataset: AnyPath | None, devices: Sequence[str], ray: str | None, on_progress: Progress | None
    ) -> None:
        if ray and list(devices) not in ([], ["cpu"], ["cuda"]):
            remedy = "Give --device cpu or --device cuda, or leave it out."
            raise InputError("with --ray the cluster chooses among its devices", remedy=remedy)
        self.ray = ray
        self.on_progress = on_progress or (lambda *_: None)
        self._dataset = dataset
        self._devices = devices
        self._remote: dict[str | None, Dataset] = {}
        self._backend = self._open_backend() if devices and not ray else None  # refuses a wrong device

    @property
    def backend(self) -> Backend:
        self._backend = self._backend or self._open_backend()
        return self._backend

    def head_start(self) -> None:
        """Importing torch is most of a short run, so local processes do it while the run is planned."""
        if not self.ray:
            self.backend.start(1)

    def widened(self, lanes: int) -> Engine:
        """Another, for the caller to close, that runs so many untimed jobs at once on each device."""
        from harness.backends.local import LocalBackend
        from harness.gpu.devices import choose_devices

        wide = Engine(None, (), None, self.on_progress)
        wide._backend = LocalBackend(choose_devices(self._devices) * lanes)
        return wide

    def dataset(self, flags: Mapping[str, Any]) -> Dataset:
        """A folder is read again, since it may have been edited. The hub's stays at the commit first seen."""
        from harness.dataset.load import open_dataset

        given = self._dataset if flags.get("dataset") is None else flags["dataset"]
        spec = None if given is None else os.fspath(given)
        dataset = self._remote.get(spec) or open_dataset(spec)
        if dataset.is_remote:
            self._remote[spec] = dataset
        return dataset

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.close()

    def _open_backend(self) -> Backend:
        if self.ray:
            from harness.backends.ray import RayBackend

            return RayBackend(self.ray, *self._devices)
        if find_spec("fcntl") is None:
            remedy = "Use WSL, or --ray with a Linux cluster. Commands that run nothing work here."
            raise InputError("running a kernel needs Linux", remedy=remedy)
        from harness.backends.local import LocalBackend
        from harness.gpu.devices import choose_devices

        return LocalBackend(choose_devices(self._devices))
