"""Which of a workload's stored results counts, as the leaderboard and `compare` show it."""

import pytest

from entry_samples import harness, leaderboard, make_dataset, make_solution, record

PASS, FAIL = [1, 1], [None, 1]
SLOWER = [5, 5]


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data")


def run(latencies, **options):
    fields = {name: options.pop(name) for name in ("judge_version", "official") if name in options}
    return latencies, fields | {"flags": options}


@pytest.mark.parametrize(
    ("runs", "status", "latency_ms"),
    [
        ([run(FAIL), run(PASS)], "complete", 1),
        ([run(FAIL), run(PASS, trials=5)], "complete", 1),
        ([run(FAIL), run(PASS, no_compile=True)], "failed", None),
        ([run(FAIL), run(PASS, trials=1)], "failed", None),
        ([run(FAIL), run(PASS, iterations=2)], "failed", None),
        ([run(FAIL), run(PASS, judge_version=0)], "failed", None),
        ([run(FAIL, seed=1), run(PASS)], "failed", None),
        ([run(FAIL, seed=1), run(FAIL, seed=2), run(PASS, seed=2)], "failed", None),
        ([run(FAIL, seed=1), run(PASS), run(PASS, seed=1)], "complete", 1),
        ([run(PASS), run(FAIL, trials=1)], "failed", None),
        ([run(PASS), run(FAIL, judge="official")], "complete", 1),
        ([run(PASS), run([None, None], official="TIMEOUT", timeout_s=0.1)], "complete", 1),
        ([run(PASS), run([None, None], official="TIMEOUT")], "failed", None),
        ([run(SLOWER), run(PASS, seed=1)], "complete", 1),
        ([run(SLOWER), run(PASS, iterations=1)], "complete", 5),
        ([run(PASS, judge_version=0)], "stale", 1),
        ([run(FAIL, judge_version=0)], "failed", None),
        ([run(FAIL, judge_version=0), run(PASS)], "complete", 1),
        ([run(PASS, judge_version=0), run(SLOWER, trials=1)], "complete", 5),
    ],
)
def test_a_weaker_run_never_overrides_a_stronger_one(data, runs, status, latency_ms):
    for latencies, fields in runs:
        record(data, make_solution("a"), latencies, **fields)
    ((row,),) = (board["rows"] for board in leaderboard(data)["boards"])
    assert (row["status"], row["mean_latency_ms"]) == (status, latency_ms)
    assert row["rank"] == (1 if status == "complete" else None)


def test_a_pass_with_no_time_is_not_ranked_and_hides_no_time(data):
    untimed = {"verdict": "pass", "official": "PASSED"}
    record(data, make_solution("timed"), SLOWER)
    for name in ("timed", "crowded"):
        record(data, make_solution(name), [None, None], **untimed)
    rows = leaderboard(data)["boards"][0]["rows"]
    assert [(r["solution"], r["rank"], r["mean_latency_ms"]) for r in rows] == [
        ("timed", 1, 5),
        ("crowded", None, None),
    ]


def test_no_rank_rests_on_a_stale_baseline(data):
    record(data, make_solution("old"), SLOWER, role="baseline", judge_version=0)
    record(data, make_solution("new"), PASS)
    assert leaderboard(data)["boards"][0]["denominator"]["kind"] == "fastest"


@pytest.mark.parametrize(
    ("older", "newer", "fields", "status"),
    [
        (PASS, SLOWER, {}, 0),
        (FAIL, PASS, {}, 0),
        (PASS, FAIL, {}, 1),
        (FAIL, FAIL, {}, 1),
        (PASS, PASS, {"official": "INCORRECT_NUMERICAL"}, 1),
        (PASS, [None, None], {"verdict": "error"}, 3),
        (PASS, PASS, {"judge_version": 0}, 3),
    ],
)
def test_compare_fails_when_the_newer_version_does(data, older, newer, fields, status):
    record(data, make_solution("a"), older)
    record(data, make_solution("a", source="def run(x):\n    return x + x\n"), newer, **fields)
    for form in ([], ["--json"], ["--csv"]):
        assert harness("compare", "a", "--dataset", data, *form).exit_code == status
