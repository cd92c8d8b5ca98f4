"""Jobs on this machine's devices. Each has lanes, a worker and a thread apiece, which all runs share."""

from __future__ import annotations

import math
import os
import pkgutil
import queue
import tempfile
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from harness.engine import cancelling
from harness.engine.backends.lanes import Backlog, Stint, most_lanes, room_bytes
from harness.engine.backends.worker import Worker
from harness.engine.gpu.devices import choose_devices, environment_for, hardware_name
from harness.files.scratch import temporary_path

if TYPE_CHECKING:
    from harness.schema.dependencies import Dependencies
    from harness.schema.device import Device
    from harness.schema.job import Job
    from harness.schema.result import Outcome

_GRACE_S = 0.1  # for a job to end by itself once its run is stopped, which keeps its referee


def run_job(worker: Worker, job: Job) -> Outcome:
    """A tool is looked for and set up here, since this is the machine that has the device."""
    return pkgutil.resolve_name(job.tool)(job, worker.run) if job.tool else worker.run(job)


@dataclass(eq=False)
class _Client:
    """A run, while it lasts."""

    backlog: Backlog
    spares: int  # none for a run in several lanes, whose processes start as each lane gets its turn
    finished: queue.SimpleQueue[tuple[Job, Outcome] | BaseException] = field(
        default_factory=queue.SimpleQueue
    )
    over: bool = False


@dataclass(eq=False)
class _Lane:
    place: int  # its device's number
    worker: Worker
    client: _Client | None = None  # None while it is idle
    served: _Client | None = None  # since its last reset
    share: float = 0.0  # of its device's room, which it keeps while it is idle


class LocalBackend:
    """Referees, their loaded references and spare candidate processes last from run to run."""

    def __init__(self, devices: Sequence[Device], run: Callable[[Worker, Job], Outcome] = run_job) -> None:
        self._devices, self._run_job = devices, run
        self._most_lanes = most_lanes(len(devices))
        self._changed = threading.Condition()  # guards all that follows
        self._lanes: list[_Lane] = []  # the oldest first
        self._clients: list[_Client] = []
        self._rooms: dict[int, float] = {}
        self._lease = temporary_path(Path(tempfile.gettempdir()))  # among its own lanes on a CPU

    @property
    def device(self) -> Device:
        return self._devices[0]

    @property
    def hardware(self) -> str:
        return hardware_name(self.device)

    @property
    def torch_version(self) -> str:
        import importlib.metadata

        return importlib.metadata.version("torch")

    def holds(self, dependencies: Dependencies) -> bool:
        return dependencies.hold_in(environment_for(self.device))

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        return {name: os.environ[name] for name in names if name in os.environ}

    def beside(self, devices: Sequence[str]) -> LocalBackend:
        return LocalBackend(choose_devices(devices), self._run_job)

    def start(self, spares: int) -> None:
        with self._changed:
            for place in range(len(self._devices)):
                if not (lanes := self._at(place)):
                    self._new_lane(place, spares)
                elif not lanes[0].client:
                    lanes[0].worker.reset(spares)

    def run(
        self, jobs: Sequence[Job], deadline: float = math.inf
    ) -> Generator[tuple[Job, Outcome], None, None]:
        from harness.engine.backends.order import longest_first  # `start` must not wait for pydantic

        backlog = Backlog(longest_first(jobs) if len(self._devices) > 1 else jobs)
        entrants = {(s.name, s.digest, s is job.baseline) for job in jobs for s in job.entrants}
        client, left = _Client(backlog, len(entrants) if backlog.width == 1 else 0), len(jobs)
        try:
            with self._changed:
                self._clients.append(client)
                self._dispatch()
            while left and (left_s := deadline - monotonic()) > 0:
                cancelling.check()
                try:
                    item = client.finished.get(timeout=min(left_s, cancelling.POLL_S))
                except queue.Empty:
                    continue
                if isinstance(item, BaseException):
                    raise item
                left -= 1
                yield item
        finally:
            with self._changed:
                client.over = True
                self._clients[:] = [other for other in self._clients if other is not client]

                def own() -> list[_Lane]:
                    return [lane for lane in self._lanes if lane.client is client]

                while not self._changed.wait_for(lambda: not own(), _GRACE_S):
                    for lane in own() if left else ():
                        lane.worker.interrupt()
                self._dispatch()

    def abort(self, error: Exception) -> None:
        """Safe from another thread: the runs in hand raise this, and so stop."""
        for client in list(self._clients):
            client.finished.put(error)

    def close(self) -> None:
        with self._changed:
            self._discard(list(self._lanes))
            self._lease.unlink(missing_ok=True)

    def _at(self, place: int) -> list[_Lane]:
        return [lane for lane in self._lanes if lane.place == place]

    def _new_lane(self, place: int, spares: int) -> _Lane:
        self._lanes.append(_Lane(place, Worker(self._devices[place], spares, str(self._lease))))
        return self._lanes[-1]

    def _discard(self, lanes: Sequence[_Lane]) -> None:
        for lane in lanes:  # the driver takes a while to free a GPU, so all begin at once
            lane.worker.interrupt()
        for lane in lanes:
            self._lanes.remove(lane)
            lane.worker.close()

    def _dispatch(self) -> None:
        while self._begin_one():
            pass
        self._changed.notify_all()

    def _begin_one(self) -> bool:
        """The run with the fewest lanes comes first. None overtakes it, so a large job gets its turn."""
        busy = [lane for lane in self._lanes if lane.client]
        for place in sorted(range(len(self._devices)), key=lambda n: sum(lane.place == n for lane in busy)):
            for client in sorted(self._clients, key=lambda c: sum(lane.client is c for lane in busy)):
                if stint := client.backlog.offer(place):
                    if not (lane := self._lane_for(client, stint, place)):
                        break
                    job = client.backlog.begin(stint, place)
                    lane.client = client
                    threading.Thread(target=self._serve, args=(lane, client, stint, job), daemon=True).start()
                    return True
        return False

    def _lane_for(self, client: _Client, stint: Stint, place: int) -> _Lane | None:
        lanes, device = self._at(place), self._devices[place]
        busy, idle = [x for x in lanes if x.client], [x for x in lanes if not x.client]
        if len(busy) >= self._most_lanes:
            return None
        if not busy and len(idle) < 2:
            self._rooms[place] = room_bytes(device, len(self._devices))
        share = stint.share(device, self._rooms[place])
        if busy and share + sum(lane.share for lane in busy) > 1:
            return None
        lane = min(idle, key=lambda x: x.served is not client, default=None)
        lane = lane or self._new_lane(place, len(stint.jobs[0].entrants))
        lane.share, others = share, [x for x in idle if x is not lane]
        while others and sum(x.share for x in self._at(place)) > 1:
            self._discard([others.pop()])
        return lane

    def _serve(self, lane: _Lane, client: _Client, stint: Stint, first: Job) -> None:
        job: Job | None = first
        try:
            if lane.served is not client:
                lane.worker.reset(client.spares, batch=client.backlog.width > 1)
            lane.served = client
            while job and not client.over:
                crowded = len(self._at(lane.place)) > 1
                outcome = self._run_job(lane.worker, job)
                with self._changed:
                    if (crowded or len(self._at(lane.place)) > 1) and _lacked_memory(outcome):
                        stint.jobs.appendleft(job)
                        stint.alone = True
                        break
                    client.finished.put((job, outcome))
                    job = stint.jobs.popleft() if stint.jobs else None
            if not lane.worker.stopped and (job or client.over or not client.backlog.waiting):
                lane.worker.reset(client.spares)  # an edit may follow
                lane.served = None
        except BaseException as error:
            client.finished.put(error)
        finally:
            with self._changed:
                client.backlog.leave(stint, lane.place)
                lane.client = None
                try:
                    self._discard([lane] if lane.worker.stopped else [])
                    self._dispatch()
                except Exception as error:  # no other thread would see it
                    self.abort(error)


def _lacked_memory(outcome: Outcome) -> bool:
    reports = [outcome.reference.findings, *(result.findings for result in outcome.results)]
    return any(finding.code == "out-of-memory" for findings in reports for finding in findings)
