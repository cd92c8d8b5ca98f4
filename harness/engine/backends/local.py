"""Jobs on this machine's devices, one at a time on each."""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Generator, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from harness.engine.backends.worker import Worker
from harness.engine.gpu.devices import hardware_name

if TYPE_CHECKING:
    from harness.schema.device import Device
    from harness.schema.job import Job
    from harness.schema.result import Outcome


class LocalBackend:
    """Each device's referee, its loaded references and a spare candidate process last from run to run."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._workers: list[Worker] = []

    @property
    def device(self) -> Device:
        return self._devices[0]

    @property
    def hardware(self) -> str:
        return hardware_name(self.device)

    def start(self, spares: int) -> None:
        for worker in self._workers:
            worker.reset(spares)
        self._workers += [Worker(device, spares) for device in self._devices[len(self._workers) :]]

    def run(
        self, jobs: Sequence[Job], deadline: float = math.inf
    ) -> Generator[tuple[Job, Outcome], None, None]:
        from harness.engine.backends.order import longest_first  # `start` must not wait for pydantic

        entrants = {(s.name, s.digest, s is job.baseline) for job in jobs for s in job.entrants}
        self.start(len(entrants))
        workers = list(self._workers)
        waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        for job in [*(longest_first(jobs) if len(workers) > 1 else jobs), *[None] * len(workers)]:
            waiting.put(job)
        finished: queue.SimpleQueue[tuple[Job, Outcome] | BaseException] = queue.SimpleQueue()
        stop = threading.Event()

        def serve(worker: Worker) -> None:
            try:
                while not stop.is_set() and (job := waiting.get()):
                    finished.put((job, worker.run(job)))
            except BaseException as error:
                finished.put(error)

        threads = [threading.Thread(target=serve, args=(worker,), daemon=True) for worker in workers]
        for thread in threads:
            thread.start()
        left = len(jobs)
        try:
            while left:
                item = finished.get(timeout=None if math.isinf(deadline) else max(deadline - monotonic(), 0))
                if isinstance(item, BaseException):
                    raise item
                left -= 1
                yield item
        except queue.Empty:
            return
        finally:
            stop.set()
            for worker, thread in zip(workers, threads, strict=True):
                while left and thread.is_alive():
                    worker.interrupt()
                    thread.join(0.1)
                thread.join()
            if left:
                self.close()
            else:
                self.start(len(entrants))  # an edit is likely to follow

    def close(self) -> None:
        for worker in self._workers:  # the driver takes a while to free a GPU, so all begin at once
            worker.interrupt()
        while self._workers:
            self._workers.pop().close()
