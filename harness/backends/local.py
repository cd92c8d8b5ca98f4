"""Jobs on this machine's devices, one at a time on each."""

import queue
import threading
from collections.abc import Generator, Sequence
from typing import Self

from harness.backends.worker import Worker
from harness.dataset.sizes import tensor_bytes
from harness.model.job import Job
from harness.model.result import Outcome


class Pool:
    """Make it early: its processes import torch while the caller plans."""

    def __init__(self, devices: Sequence[str], spares: int, started: dict[str, Worker] | None = None) -> None:
        """Empties `started`: referees for other devices are closed."""
        started = started or {}
        self._workers = [started.pop(device, None) or Worker(device, spares) for device in devices]
        while started:
            started.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Outcome], None, None]:
        """In order of finishing; a pool runs once. Closing the generator stops the jobs in hand."""
        waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        for job in [*(longest_first(jobs) if len(self._workers) > 1 else jobs), *[None] * len(self._workers)]:
            waiting.put(job)
        finished: queue.SimpleQueue[tuple[Job, Outcome] | BaseException] = queue.SimpleQueue()
        stop = threading.Event()

        def serve(worker: Worker) -> None:
            try:
                while not stop.is_set() and (job := waiting.get()):
                    finished.put((job, worker.run(job)))
                worker.interrupt()  # the driver takes a while to free a GPU, so it starts now
            except BaseException as error:
                finished.put(error)

        threads = [threading.Thread(target=serve, args=(worker,), daemon=True) for worker in self._workers]
        for thread in threads:
            thread.start()
        left = len(jobs)
        try:
            while left:
                item = finished.get()
                if isinstance(item, BaseException):
                    raise item
                left -= 1
                yield item
        finally:
            stop.set()
            for worker, thread in zip(self._workers, threads, strict=True):
                while left and thread.is_alive():
                    worker.interrupt()
                    thread.join(0.1)
                thread.join()


def run_jobs(jobs: Sequence[Job], devices: Sequence[str]) -> Generator[tuple[Job, Outcome], None, None]:
    if jobs:
        with Pool(devices[: len(jobs)], len(jobs[0].entrants)) as pool:
            yield from pool.run(jobs)


def longest_first(jobs: Sequence[Job]) -> list[Job]:
    """So that no device is left with a long job at the end. Jobs for the same solutions stay together."""
    groups: dict[tuple[str, ...], list[Job]] = {}
    for job in jobs:
        groups.setdefault((job.definition.name, *(s.name for s in job.entrants)), []).append(job)
    ordered = [sorted(group, key=_size, reverse=True) for group in groups.values()]
    return [job for group in sorted(ordered, key=lambda group: -_size(group[0])) for job in group]


def _size(job: Job) -> int:
    return tensor_bytes(job.definition, job.workload)
