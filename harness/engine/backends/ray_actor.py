"""The Ray actor that holds one device. It imports late, so as to say what its node lacks."""

import os
import shutil
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.files.scratch import temporary_path
from harness.schema.device import Device
from harness.schema.errors import InputError


class Actor:
    def __init__(self) -> None:
        self._folder = temporary_path(Path(tempfile.gettempdir()))  # exists while it holds a job's tensors
        self._running = threading.Lock()
        self._worker: Any = None

    def start(self, device: str) -> str | None:
        """Start a worker. Returns what this node lacks, if anything."""
        try:
            from harness.engine.backends.worker import Worker
            from harness.engine.gpu.devices import choose_devices
        except ImportError as error:
            return str(error)
        on_gpu = Device(device).is_gpu
        needed = ["torch", "numpy", "safetensors", "platformdirs", "pydantic", "psutil"]
        if missing := [name for name in needed + ["pynvml"] * on_gpu if not find_spec(name)]:
            return f"{', '.join(missing)} not installed"
        if on_gpu:
            import ray

            # Ray does this too, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set on the node.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        try:
            with self._running:
                self._worker = Worker(choose_devices([device])[0])
        except InputError as error:
            return error.cause
        return None

    def reset(self, spares: int) -> None:
        with self._running:
            self._worker.reset(spares)

    def receive(self, name: str, piece: bytes) -> None:
        """Append to one of the next job's tensor files."""
        self._folder.mkdir(0o700, exist_ok=True)
        with (self._folder / name).open("ab") as file:
            file.write(piece)

    def run(self, job_json: str) -> str:
        """The job names its tensor files as `receive` was told them."""
        from harness.schema.job import Job

        job = Job.model_validate_json(job_json)
        job.blobs = {path: str(self._folder / name) for path, name in job.blobs.items()}
        try:
            with self._running:
                return self._worker.run(job).model_dump_json()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        """May be called while `start` or `run` is under way."""
        if self._worker:
            self._worker.interrupt()
        shutil.rmtree(self._folder, ignore_errors=True)
        with self._running:
            if self._worker:
                self._worker.close()
