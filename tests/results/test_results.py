import math
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import entry_samples
from entry_samples import harness, make_dataset, make_result, make_solution, record
from harness.dataset.load import open_dataset
from harness.results.store import Store
from harness.results.store.results import store_path

# Says so after each result is added.
WRITER = """
import sys
from entry_samples import *
dataset, solution = open_dataset(sys.argv[1]), make_solution(sys.argv[2])
workload = dataset.workloads["double"][0]
with Store.open() as store:
    for n in range(1, int(sys.argv[3]) + 1):
        result = make_result(dataset, solution, workload, n, log="x" * 50_000)
        store.add(result, solution, workload, dataset="d", revision=None)
        print(n, flush=True)
"""


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data")


def start_writer(data, name, count):
    command = [sys.executable, "-c", WRITER, data, name, str(count)]
    return subprocess.Popen(
        command, cwd=Path(entry_samples.__file__).parent, stdout=subprocess.PIPE, text=True
    )


def test_a_result_comes_back_whole_with_its_provenance(data):
    dataset, solution = open_dataset(str(data)), make_solution("a")
    workload = dataset.workloads["double"][0]
    result = make_result(dataset, solution, workload, None, log="\udc80\0é", max_absolute_error=math.inf)
    with Store.open() as store:
        store.add(result, solution, workload, dataset="d", revision="r", commit="c", licence="MIT")
    with Store.open() as store:
        snapshot = store.snapshot()
        (kept,) = snapshot.measurements
        assert (store.details(kept.id), store.solution(kept.solution)) == (result, solution)
    context = snapshot.contexts[kept.context]
    assert (context.dataset, context.revision, context.commit, context.licence) == ("d", "r", "c", "MIT")
    assert (context.hardware, context.libs, context.settings) == ("H100", {"torch": "2.12"}, result.settings)


def test_concurrent_writers_and_killed_ones_lose_no_finished_result(data):
    writers = {name: start_writer(data, name, 30) for name in ("a", "b")}
    doomed = {name: start_writer(data, name, 10**6) for name in ("c", "d")}
    finished = {}
    for name, process in doomed.items():
        lines = [process.stdout.readline() for _ in range(20)]
        process.kill()
        finished[name] = len(lines) + len(process.communicate()[0].splitlines())
    finished |= {name: len(process.communicate()[0].splitlines()) for name, process in writers.items()}
    assert (finished["a"], finished["b"]) == (30, 30)
    with Store.open() as store:
        snapshot = store.snapshot()
        for name, count in finished.items():
            kept = [m for m in snapshot.measurements if snapshot.solutions[m.solution].name == name]
            assert [store.details(m.id).latency_ms for m in kept][:count] == list(range(1, count + 1))


@pytest.mark.parametrize("damage", ["newer", "garbage"])
def test_a_store_that_cannot_be_read_is_named_and_left_alone(data, damage):
    record(data, make_solution("a"), [1])
    if damage == "newer":
        connection = sqlite3.connect(store_path())
        connection.execute("PRAGMA user_version = 99")
        connection.close()
    else:
        store_path().write_bytes(b"not a database" * 100)
    before = store_path().read_bytes()
    done = harness("leaderboard", "--dataset", data)
    assert (done.exit_code, store_path().read_bytes()) == (2, before)
    assert str(store_path()) in done.stderr and ("format 99" in done.stderr) == (damage == "newer")
