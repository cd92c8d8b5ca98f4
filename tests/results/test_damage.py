"""One broken row costs only the results that rest on it, and a locked store does not hold up Ctrl-C."""

import json
import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from entry_samples import harness, make_dataset, make_solution, record
from harness.results.store import Store, database
from harness.results.store.results import store_path

JUNK = ["'{'", "'[]'", "'{}'", "x'ff00'", "CAST(x'7bff' AS TEXT)", "5"]
DAMAGE = [
    *(
        f"UPDATE {table} SET body = {junk} WHERE id = 1"
        for table in ("contexts", "workloads")
        for junk in JUNK
    ),
    *(f"UPDATE details SET body = {junk} WHERE result = 1" for junk in JUNK),
    "UPDATE solutions SET body = '{' WHERE id = 1",
    "UPDATE solutions SET name = x'ff' WHERE id = 1",
    "UPDATE details SET trace_key = 'x' WHERE result = 1",
    *(
        f"UPDATE results SET {change} WHERE id = 1"
        for change in ("verdict = 'ok'", "official = 3", "context = 9")
    ),
    *(f"UPDATE results SET latency_ms = {junk} WHERE id = 1" for junk in ("'fast'", "-1", "9e999", "x'00'")),
    "UPDATE results SET verdict = CAST(x'70ff' AS TEXT) WHERE id = 1",
    "UPDATE results SET timestamp = x'00' WHERE id = 1",
    *(f"DELETE FROM {table} WHERE rowid = 1" for table in ("solutions", "workloads", "contexts", "details")),
]


@pytest.fixture
def data(tmp_path):
    """The first row of every table belongs to `hurt` alone."""
    root = make_dataset(tmp_path / "data", names=("double", "twice"))
    record(root, make_solution("hurt", "twice"), [None], hardware="other")
    record(root, make_solution("a"), [1, 1])
    record(root, make_solution("b"), [2, 2])
    return root


def alter(statement):
    with closing(sqlite3.connect(store_path(), isolation_level=None)) as connection:
        connection.execute(statement)


@pytest.mark.parametrize("statement", DAMAGE)
def test_every_reader_names_a_broken_row_and_goes_on(data, tmp_path, statement):
    alter(statement)
    board = harness("leaderboard", "--dataset", data, "--json", "--html", tmp_path / "page.html")
    assert (board.exit_code, "results.sqlite: row 1 of " in board.stderr) == (3, True)
    ranks = {r["solution"]: r["rank"] for b in json.loads(board.stdout)["boards"] for r in b["rows"]}
    assert (ranks["a"], ranks["b"]) == (1, 2)
    assert harness("compare", "a", "b", "--dataset", data, "--csv").stdout.count("\n") == 3
    assert harness("traces", "export").stdout.count('"definition":"double"') == 4


@pytest.mark.parametrize("table", ["solutions", "workloads", "contexts"])
def test_the_same_evaluation_mends_a_shared_row(data, table):
    alter(f"UPDATE {table} SET body = '{{' WHERE id = 1")
    record(data, make_solution("hurt", "twice"), [None], hardware="other")
    with Store.open() as store:
        assert (len(store.snapshot().measurements), store.solution(1).name, store.problems) == (6, "hurt", [])


def test_a_deleted_row_gives_its_results_to_no_other(data):
    alter("DELETE FROM solutions WHERE name = 'b'")
    alter("DELETE FROM results WHERE id = 5")
    record(data, make_solution("c"), [3])
    with Store.open() as store:
        snapshot = store.snapshot()
        kept = [m for m in snapshot.measurements if snapshot.solutions[m.solution].name == "c"]
        assert [store.details(m.id).latency_ms for m in kept] == [3]


@pytest.mark.timeout(60)
def test_a_locked_store_is_waited_for_but_not_past_ctrl_c_or_the_limit(data, monkeypatch):
    with closing(sqlite3.connect(store_path(), isolation_level=None, check_same_thread=False)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(database, "_LOCK_WAIT_S", 500)  # past the test's own limit
        threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        assert harness("leaderboard", "--dataset", data).exit_code == 130
        monkeypatch.setattr(database, "_LOCK_WAIT_S", 0)
        assert "Close the other program" in harness("leaderboard", "--dataset", data).stderr
        monkeypatch.setattr(database, "_LOCK_WAIT_S", 60)
        holder.execute("COMMIT")
        holder.execute("BEGIN")
        holder.execute("SELECT * FROM results").fetchall()  # a reader holds up only the commit
        threading.Timer(0.5, holder.rollback).start()
        record(data, make_solution("c"), [3])
    with Store.open() as store:
        assert len(store.snapshot().measurements) == 6
