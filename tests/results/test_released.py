"""What commit ab9ecd8 stored opens whole, as it is and through later migrations."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from dataset_samples import REFERENCE, definition, harness, harness_json, write
from harness.dataset.load import open_dataset
from harness.formats import read_solution
from harness.results import counting
from harness.results.counting import Runs
from harness.results.store import Store, database
from harness.results.store.results import store_path
from harness.schema.errors import InputError
from harness.schema.job import Job
from harness.schema.settings import Settings

RELEASED = Path(__file__).parents[1] / "fixtures/ab9ecd8"
LATEST = len(database.MIGRATIONS)

# Says so once it has read the store's format and asks for the lock. Its migration cannot run twice.
RACER = """
import sqlite3
from harness.results.store import Store, database

def connect(*arguments, connect=sqlite3.connect, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(lambda sql: sql == "BEGIN IMMEDIATE" and print("waiting", flush=True))
    return connection

def migration(connection):
    connection.execute("ALTER TABLE results ADD COLUMN note TEXT")
    print("migrated")

sqlite3.connect = connect
database.MIGRATIONS.append(migration)
with Store.open() as store:
    print(len(store.snapshot().measurements))
"""


@pytest.fixture(autouse=True)
def released(private_home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    store_path().parent.mkdir()
    shutil.copy("results.sqlite", store_path())


def add_migrations(monkeypatch, *migrations):
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, *migrations])


def add_notes(connection):
    connection.execute("ALTER TABLE results ADD COLUMN note TEXT")
    connection.execute("UPDATE results SET note = verdict")


def query(sql):
    with closing(sqlite3.connect(store_path())) as connection:
        return [value for (value,) in connection.execute(sql)]


def cut_to(found, then):
    """Without the keys that later releases have added."""
    if isinstance(then, dict):
        return {key: cut_to(found[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [cut_to(*pair) for pair in zip(found, then, strict=True)]
    return found


@pytest.mark.parametrize("migrations", [[], [add_notes]])
def test_the_leaderboard_and_the_traces_are_as_they_were(monkeypatch, migrations):
    add_migrations(monkeypatch, *migrations)
    then = json.loads(Path("leaderboard.json").read_text())
    monkeypatch.setattr(counting, "JUDGE_VERSION", 0)  # as the judge was then
    status, now = harness_json("leaderboard", "--dataset", "dataset")
    assert (status, cut_to(now, then)) == (0, then)
    assert harness("traces", "export").stdout == Path("traces.jsonl").read_text()
    assert "0 results; 1 already" in harness("traces", "import", write(Path("t.jsonl"), imported())).stdout


def test_its_passes_are_shown_as_stale_and_its_failures_stand():
    _, now = harness_json("leaderboard", "--dataset", "dataset")
    rows = {row["solution"]: row for board in now["boards"] for row in board["rows"]}
    assert [rows[name]["status"] for name in ("right", "wrong", "mine")] == ["stale", "failed", "partial"]
    right = rows["right"]
    assert (right["rank"], right["passed"], right["provisional_score"]) == (None, 2, 1)
    assert right["notes"] == ["2 stale results: an earlier version of the judge passed it"]


def imported():
    return [line for line in Path("traces.jsonl").read_text().splitlines() if '"mine"' in line]


@pytest.mark.parametrize(
    "name, uuid, seed, verdict",
    [
        ("right", "bbb", 0, "pass"),
        ("wrong", "bbb", 0, "fail"),
        ("right", "aaa", 7, "pass"),
        ("right", "bbb", 7, None),
    ],
)
def test_a_job_finds_its_results(name, uuid, seed, verdict):
    dataset = open_dataset("dataset")
    (pair,) = dataset.select(prefixes=[uuid])
    digest = dataset.workload_digest(*pair)
    job = Job(definition=pair[0], workload=pair[1], settings=Settings(seed=seed), workload_digest=digest)
    with Store.open() as store:
        snapshot = store.snapshot()
    runs = Runs(snapshot, "CPU").of(job, read_solution(f"{name}.json"))
    found = [m.verdict for m in runs if snapshot.contexts[m.context].settings.digest == job.settings.digest]
    assert set(found) == {verdict} - {None}


def test_a_new_setting_changes_a_digest_only_away_from_its_default():
    class Later(Settings):
        cold_cache: bool = False

    changed = {"atol": 1.0, "rtol": 0.3, "matched_ratio": 0.9, "error_limit": 0.5, "trials": 1, "warmup": 2}
    changed |= {"iterations": 3, "seed": 7, "judge": "official", "normalize_keys": True}
    for values, digest in [
        ({}, "e60db739f50276e36316f1defc18141f961436eb6e354c1d2346537a28a814c1"),
        (changed, "c44637d5d81f95ee1ad6f8833135a7ccddfa84d8f4699952971516b299c465cb"),
    ]:
        assert Settings(**values).digest == Later(**values, cold_cache=False, timeout_s=1).digest == digest
        assert Later(**values, cold_cache=True).digest != digest


def test_the_lock_file_stands_for_its_dataset():
    status, report = harness_json("dataset", "diff", "dataset.lock", "dataset", "--exit-code")
    assert (status, [part["status"] for part in report["definitions"]]) == (0, ["unchanged"])

    moves_bbb = REFERENCE.replace("+ 1", "+ 1 + (len(x) == 3)")
    write(Path("dataset/definitions/scale/scale_w8.json"), definition(reference=moves_bbb))
    status, report = harness_json("regress", "dataset.lock", "dataset", "right.json", "wrong.json")
    events = {(e["workload"], e["solution"], e["kind"]) for e in report["events"] if e["effect"] != "note"}
    expected = {("bbb", None, "outputs-moved"), ("bbb", "right", "now-fails"), ("bbb", "wrong", "now-passes")}
    assert (status, events) == (1, expected)


def test_migrations_run_in_order_and_once(monkeypatch):
    add_migrations(monkeypatch, add_notes, lambda c: c.execute("UPDATE results SET note = note || '!'"))
    for _ in range(2):
        with Store.open():
            assert query("SELECT DISTINCT note FROM results ORDER BY note") == ["fail!", "pass!"]
    assert query("PRAGMA user_version") == [LATEST + 2]


@pytest.mark.parametrize("stop", [sqlite3.OperationalError("disk I/O error"), KeyboardInterrupt()])
def test_a_migration_that_fails_leaves_the_store_as_the_one_before_left_it(monkeypatch, stop):
    def fails(connection):
        connection.execute("DROP TABLE details")
        connection.execute("DELETE FROM results")
        raise stop

    add_migrations(monkeypatch, add_notes, fails)
    with pytest.raises((InputError, KeyboardInterrupt)), Store.open():
        pass
    assert query("PRAGMA user_version") == [LATEST + 1]
    assert query("SELECT count(note) FROM results JOIN details ON result = id") == [10]


def test_of_two_processes_that_race_one_migrates_and_both_read():
    with Store.open() as store, store.batch():  # both must see the old format before either can change it
        racers = [
            subprocess.Popen([sys.executable, "-c", RACER], stdout=subprocess.PIPE, text=True) for _ in "ab"
        ]
        assert [racer.stdout.readline() for racer in racers] == ["waiting\n"] * 2
    said = [racer.communicate()[0].replace("waiting\n", "") for racer in racers]  # a long wait is retried
    assert sorted(said) == ["10\n", "migrated\n10\n"]
    assert query("PRAGMA user_version") == [LATEST + 1]
