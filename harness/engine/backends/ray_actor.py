"""The Ray actor that holds one device. It imports late, so as to say what its node lacks."""

import os
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class Actor:
    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None  # only while it holds a job's tensors
        self._running = threading.Lock()
        self._worker: Any = None

    def start(self, device: str) -> str | None:
        """Start a worker. Returns what this node lacks, if anything."""
        try:
            from harness.engine.backends.worker import Worker
            from harness.engine.gpu.devices import choose_devices
            from harness.schema.errors import InputError
        except ImportError as error:
            return str(error)
        needed = ["torch", "numpy", "safetensors", "platformdirs", "pydantic", "psutil"]
        if missing := [name for name in needed + ["pynvml"] * (device != "cpu") if not find_spec(name)]:
            return f"{', '.join(missing)} not installed"
        if device != "cpu":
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
        with self._path(name).open("ab") as file:
            file.write(piece)

    def run(self, job_json: str) -> str:
        """The job names its tensor files as `receive` was told them."""
        from harness.schema.job import Job

        job = Job.model_validate_json(job_json)
        job.blobs = {path: str(self._path(name)) for path, name in job.blobs.items()}
        try:
            with self._running:
                return self._worker.run(job).model_dump_json()
        finally:
            self._drop_tensors()

    def close(self) -> None:
        """May be called while `start` or `run` is under way."""
        if self._worker:
            self._worker.interrupt()
        self._drop_tensors()
        with self._running:
            if self._worker:
                self._worker.close()

    def _path(self, name: str) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix="harness-ray-", ignore_cleanup_errors=True
        )
        return Path(self._folder.name, name)

    def _drop_tensors(self) -> None:
        folder, self._folder = self._folder, None
        if folder:
            folder.cleanup()
