"""Who runs what, and when, with workers that start no process."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import toys
from harness.engine import cancelling
from harness.engine.backends import lanes, local
from harness.engine.backends.stopping import run_unstopped, without
from harness.schema.device import CPU
from harness.schema.errors import InputError
from harness.schema.job import Job
from harness.schema.result import Environment, Finding, ReferenceReport
from harness.schema.settings import Settings

PASSED = ReferenceReport(verdict="pass")


def jobs(*names, workloads=3, together=1, **fields):
    solutions = [toys.solution(f"# {name}", toys.doubling(), name=name) for name in names]
    fields |= {"definition": toys.doubling(), "settings": Settings()}
    return [
        Job(workload=toys.workload(f"w{n}", n=2), solutions=solutions[first : first + together], **fields)
        for first in range(0, len(names), together)
        for n in range(workloads)
    ]


def failed(job, *codes):
    outcome = job.abandoned(PASSED, Environment())
    for result, code in zip(outcome.results, codes, strict=False):
        result.verdict, result.findings = ("fail", [Finding(code=code, message="")]) if code else ("pass", [])
    return outcome


class Idle:
    def __init__(self, *_):
        self.ended, self.closed = threading.Event(), False
        self.interrupt = self.ended.set
        Idle.made.append(self)

    stopped = property(lambda self: self.ended.is_set())

    def reset(self, _, batch=False):
        assert not self.closed

    def close(self):
        self.closed = True


@pytest.fixture
def backend(monkeypatch):
    Idle.made = []
    monkeypatch.setattr(local, "Worker", Idle)
    monkeypatch.setattr(local, "room_bytes", lambda *_: 2.0**40)
    monkeypatch.setenv("HARNESS_LANES", "3")
    return lambda run, devices=1: closing(local.LocalBackend([CPU] * devices, run))


def test_a_few_solutions_take_one_lane_and_many_take_all(backend):
    meeting, used_by = threading.Barrier(3, timeout=20), {}

    def run(worker, job):
        if job.solutions[0].name in "xyz" and job.workload.uuid == "w0":
            meeting.wait()
        used_by.setdefault(job.solutions[0].name, set()).add(worker)
        return failed(job)

    with backend(run) as pool:
        assert len(list(pool.run(jobs(*"abcd", together=4)))) == 3 and len(Idle.made) == 1
        assert len(list(pool.run(jobs(*"xyzpqr")))) == 18 and len(Idle.made) == 3
    assert {len(used) for used in used_by.values()} == {1} and all(worker.closed for worker in Idle.made)


@pytest.mark.parametrize(("definitions", "width"), [(5, 1), (100, 16)])
def test_a_solution_each_for_many_definitions_takes_many_lanes(definitions, width):
    (job,) = jobs("a", workloads=1)
    named = (job.definition.model_copy(update={"name": f"d{n}"}) for n in range(definitions))
    assert lanes.Backlog([job.model_copy(update={"definition": one}) for one in named]).width == width


def test_a_hang_stalls_no_other_call_and_cancelling_it_ends_only_its_lane(backend):
    hanging, cancel = threading.Event(), threading.Event()

    def run(worker, job):
        if job.solutions[0].name == "hang":
            hanging.set()
            worker.ended.wait()
        return failed(job)

    def hang():
        with cancelling.cancelled_by(cancel), pytest.raises(cancelling.Cancelled):
            list(pool.run(jobs("hang")))

    with backend(run) as pool, ThreadPoolExecutor(1) as thread:
        stuck = thread.submit(hang)
        assert hanging.wait(20)
        assert len(list(pool.run(jobs("a")))) == 3
        cancel.set()
        stuck.result()
        assert [worker.closed for worker in Idle.made] == [True, False]


def test_lack_of_memory_counts_only_with_the_device_to_itself(backend):
    meeting, met = threading.Barrier(3, timeout=20), set()

    def run(worker, job):
        if (name := job.solutions[0].name) not in met:
            met.add(name)
            meeting.wait()
        company = sum(not other.closed for other in Idle.made) > 1
        return failed(job, "out-of-memory" if name == "greedy" or (name == "large" and company) else None)

    with backend(run) as pool:
        found = sorted(
            (r.solution, r.verdict) for _, o in pool.run(jobs("large", "greedy", "z")) for r in o.results
        )
    assert found == [("greedy", "fail")] * 3 + [("large", "pass")] * 3 + [("z", "pass")] * 3


def test_a_stopped_run_leaves_no_solution_in_a_lane(backend, monkeypatch):
    monkeypatch.setenv("HARNESS_LANES", "1")
    monkeypatch.setattr(local, "_GRACE_S", 60)
    events = []
    monkeypatch.setattr(Idle, "reset", lambda *_, **__: events.append("reset"))

    def run(_, job):
        events.append(job.solutions[0].name)
        while events[-1] == "b" and pool._clients:
            time.sleep(0.001)
        return failed(job)

    with backend(run) as pool:
        with closing(pool.run(jobs(*"abc", workloads=1))) as running:
            next(running)
            while "b" not in events:
                time.sleep(0.001)
        assert events == ["reset", "a", "b", "reset"]


def test_lanes_fit_in_memory(backend, monkeypatch):
    monkeypatch.setattr(local, "room_bytes", lambda *_: 1.2 * 2**30)  # two lanes of two processes
    with backend(lambda _, job: time.sleep(0.005) or failed(job)) as pool:
        assert len(list(pool.run(jobs(*"abcdef")))) == 18 and len(Idle.made) == 2


@pytest.mark.parametrize("devices", [1, 2])
def test_each_run_gets_its_own_jobs_once_whatever_the_others_do(backend, devices):
    busy = set()

    def run(worker, job):
        assert worker not in busy and not worker.closed
        busy.add(worker)
        time.sleep(0.0005)
        busy.remove(worker)
        return failed(job, "out-of-memory" if job.solutions[0].name == "f" else None)

    def client(seed):
        draw = random.Random(seed)
        own = jobs(*draw.sample("abcdef", draw.randint(1, 6)), workloads=draw.randint(1, 4))
        with closing(pool.run(own)) as running:
            if seed % 4 == 0:
                return next(running)[0] in own
            return sorted(id(job) for job, _ in running) == sorted(map(id, own))

    with backend(run, devices) as pool, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(client, range(60)))
        assert sum(not worker.closed for worker in Idle.made) <= 3 * devices


@pytest.mark.parametrize(("stop_at", "left"), [("never", "abc"), ("hang", "bc"), ("failure", "c")])
def test_only_the_solution_that_stopped_sits_out(stop_at, left):
    first, second = jobs(*"abc", workloads=2, together=3, stop_at=stop_at)
    stopped = set()
    run_unstopped(first, stopped, lambda job: failed(job, "timeout", "mismatch", None))
    outcome = run_unstopped(second, stopped, failed)
    ran = without(second, outcome.left_out)
    assert [s.name for s in ran.solutions] == [result.solution for result in outcome.results] == list(left)


@pytest.mark.parametrize("text", ["0", "many", "-1", "1" * 5000])
def test_a_bad_count_of_lanes_is_named(monkeypatch, text):
    monkeypatch.setenv("HARNESS_LANES", text)
    with pytest.raises(InputError, match="HARNESS_LANES"):
        local.LocalBackend([CPU])


@pytest.mark.parametrize(("quota", "most"), [("max 100000", 8), ("650000 100000", 3), ("50000 100000", 2)])
def test_lanes_keep_to_a_containers_share_of_the_cores(monkeypatch, tmp_path, quota, most):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(lanes, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert lanes.most_lanes(1) == most
