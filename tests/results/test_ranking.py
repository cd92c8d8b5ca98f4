import csv
import io
import json

import click
import pytest
from rich.cells import cell_len

from entry_samples import DECODE, PREFILL, harness, leaderboard, make_dataset, make_solution, record, write
from harness.frontends.cli.main import cli


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data")


def rows(data, *arguments):
    (board,) = leaderboard(data, *arguments)["boards"]
    return {row["solution"]: row for row in board["rows"]}


def denominator(data, *arguments):
    return leaderboard(data, *arguments)["boards"][0]["denominator"]


def test_score_is_the_arithmetic_mean_of_speedups_over_the_baseline(data):
    record(data, make_solution("base"), [8, 8], role="baseline")
    record(data, make_solution("uneven"), [1, 16])  # the slowest in total, and first all the same
    record(data, make_solution("even"), [2, 2])
    found = rows(data)
    assert [(name, row["rank"], row["score"]) for name, row in found.items()] == [
        ("uneven", 1, 4.25),
        ("even", 2, 4),
        ("base", 3, 1),
    ]
    assert found["uneven"]["geomean"] == pytest.approx(2)
    assert denominator(data) == {"kind": "baseline", "solution": "base"}


def test_denominators_in_order_of_preference(data, tmp_path):
    record(data, make_solution("a"), [1, 4])
    record(data, make_solution("b"), [2, 2])
    record(data, make_solution("partial"), [0.001])
    assert denominator(data)["kind"] == "fastest"
    assert rows(data)["a"]["score"] == 0.75
    assert "not the contest's score" in harness("leaderboard", "--dataset", data).stdout
    record(data, make_solution("a"), [1, 4], reference_latency_ms=40)
    assert (denominator(data)["kind"], rows(data)["b"]["score"]) == ("reference", 20)
    official = make_solution("official", author="flashinfer")
    write(data, {"solutions/baseline/scale/double/official.json": official.model_dump_json()})
    record(data, official, [6])
    assert denominator(data)["kind"] == "reference"
    assert "official lacks times" in leaderboard(data)["boards"][0]["notes"][0]
    record(data, official, [6, 6])
    record(data, make_solution("later"), [9, 9], role="baseline")
    assert (denominator(data)["kind"], rows(data)["b"]["score"]) == ("contest-baseline", 3)
    write(tmp_path, {"b.json": make_solution("b").model_dump_json()})
    assert rows(data, "--baseline", tmp_path / "b.json")["a"]["score"] == 1.25


@pytest.mark.parametrize(
    ("fields", "verdicts"),
    [
        ({"verdict": "fail", "official": "PASSED"}, ("fail", "PASSED")),
        ({"verdict": "pass", "official": "INCORRECT_NUMERICAL"}, ("pass", "INCORRECT_NUMERICAL")),
    ],
)
def test_one_failure_by_either_judge_scores_zero(data, fields, verdicts):
    record(data, make_solution("honest"), [5, 5])
    record(data, make_solution("wrong"), [1, 1])
    record(data, make_solution("wrong"), [1], **fields)
    found = rows(data)
    assert (found["wrong"]["score"], found["wrong"]["rank"], found["wrong"]["status"]) == (0, None, "failed")
    assert (found["wrong"]["verdict"], found["wrong"]["official"]) == verdicts
    assert (found["honest"]["rank"], found["honest"]["score"]) == (1, 1)


def test_partial_coverage_has_no_rank_or_score(data):
    record(data, make_solution("whole"), [5, 5], role="baseline")
    record(data, make_solution("part"), [1])
    record(data, make_solution("unlucky"), [1, 1], verdict="invalid", official="INCORRECT_NUMERICAL")
    found = rows(data)
    assert next(iter(found)) == "whole"
    part = found["part"]
    assert (part["status"], part["rank"], part["score"], part["covered"]) == ("partial", None, None, 1)
    assert part["provisional_score"] == 5
    assert (found["unlucky"]["status"], found["unlucky"]["verdict"]) == ("partial", "invalid")


def test_differences_inside_the_noise_tie_and_ties_do_not_chain(data):
    for name, latency_ms in [("a", 1.0), ("b", 1.08), ("c", 1.16), ("d", 2.0)]:
        record(data, make_solution(name), [latency_ms] * 2, spread_ms=0.1)
    assert [(row["rank"], row["tie"]) for row in rows(data).values()] == [
        (1, True),
        (1, True),
        (3, False),
        (4, False),
    ]


def test_hardware_and_timers_are_ranked_apart(data):
    record(data, make_solution("a"), [1, 1])
    record(data, make_solution("b"), [2, 2], hardware="B200")
    record(data, make_solution("c"), [3, 3], timer="cuda-events")
    record(data, make_solution("c"), [None])
    record(data, make_solution("d"), [4, 4], hardware="Xeon", timer="wall-clock")
    boards = {
        (b["hardware"], b["timer"]): [(r["solution"], r["rank"]) for r in b["rows"]]
        for b in leaderboard(data)["boards"]
    }
    assert boards == {
        ("H100", "cupti"): [("a", 1)],
        ("B200", "cupti"): [("b", 1)],
        ("H100", "cuda-events"): [("c", None)],
        ("Xeon", "wall-clock"): [("d", 1)],
    }
    assert "CPU wall clock" in harness("leaderboard", "--dataset", data).stdout


def test_a_failure_is_not_undone_by_a_run_that_knows_less(data):
    solution = make_solution("a")
    record(data, solution, [None, 1])
    record(data, solution, [1, 1], flags={"judge": "official"})
    record(data, solution, [1, 1], verdict="error")
    record(data, solution, [1, 1], flags={"atol": 100.0})
    (board,) = leaderboard(data)["boards"]
    assert {(row["status"], row["rank"]) for row in board["rows"]} == {("failed", None), ("custom", None)}
    record(data, solution, [1, 1])
    best = leaderboard(data)["boards"][0]["rows"][0]
    assert (best["rank"], best["notes"]) == (1, ["failed 1 workload in an earlier run"])


def test_the_official_judge_alone_leaves_our_verdict_unknown(data):
    record(data, make_solution("a"), [1, 1], flags={"judge": "official"})
    assert [rows(data)["a"][key] for key in ("rank", "verdict", "official")] == [1, None, "PASSED"]


def test_edge_cases_are_noted_and_never_scored(data):
    record(data, make_solution("a"), [1, 1])
    record(data, make_solution("a"), [None], edge_case="empty")
    assert (rows(data)["a"]["score"], rows(data)["a"]["notes"]) == (
        1,
        ["fails 1 edge case, which no score counts"],
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "status"),
    [
        ("definitions/scale/double.json", "x * 2", "x * 3", "stale"),
        ("definitions/scale/double.json", "x * 2", "x * 2  # a comment", "complete"),
        ("workloads/scale/double.jsonl", '"rows": 4', '"rows": 5', "stale"),
        ("workloads/scale/double.jsonl", '"w4"', '"renamed"', "complete"),
    ],
)
def test_rows_go_stale_when_the_meaning_changes(data, file, old, new, status):
    record(data, make_solution("a"), [1, 1])
    write(data, {file: (data / file).read_text().replace(old, new)})
    row = rows(data)["a"]
    assert (row["status"], row["rank"]) == (status, 1 if status == "complete" else None)
    record(data, make_solution("a"), [1, 1])
    assert rows(data)["a"]["status"] == "complete"


def test_an_added_workload_makes_rows_partial_and_a_removed_one_does_not(data):
    record(data, make_solution("a"), [1, 1])
    assert rows(make_dataset(data, sizes=(2, 4, 8)))["a"]["status"] == "partial"
    assert rows(make_dataset(data, sizes=(2,)))["a"]["status"] == "complete"


def test_a_track_is_the_mean_of_an_authors_best_kernels(tmp_path):
    data = make_dataset(tmp_path / "data", names=(DECODE, PREFILL))
    for definition in (DECODE, PREFILL):
        record(data, make_solution("base", definition, "peer"), [12, 12], role="baseline")
    for name, definition, author, latencies in [
        ("d1", DECODE, "both", [6, 6]),
        ("d2", DECODE, "both", [4, 4]),
        ("p", PREFILL, "both", [3, 3]),
        ("d3", DECODE, "half", [2, 2]),
        ("d4", DECODE, "unfinished", [1, 1]),
        ("p2", PREFILL, "unfinished", [1]),
    ]:
        record(data, make_solution(name, definition, author), latencies)
    (track,) = leaderboard(data)["tracks"]
    assert [(row["entrant"], row["rank"], row["score"]) for row in track["rows"]] == [
        ("both", 1, 3.5),
        ("half", 2, 3),
        ("peer", 3, 1),
        ("unfinished", None, None),
    ]
    assert leaderboard(data, "--definition", DECODE)["tracks"] == []


def test_unmeasured_solutions_and_other_datasets_are_named(data, tmp_path):
    write(data, {f"solutions/{name}.json": make_solution(name).model_dump_json() for name in ("idle", "run")})
    record(data, make_solution("run"), [1, 1])
    record(make_dataset(tmp_path / "other", names=("triple",)), make_solution("far", "triple"), [1, 1])
    found = leaderboard(data)
    assert [row["solution"] for row in found["unmeasured"]] == ["idle"]
    assert "2 results" in found["notes"][0] and str(tmp_path / "other") in found["notes"][0]


def test_an_empty_store_is_said_to_be_so_and_stays_unwritten(tmp_path):
    done = harness("leaderboard")
    assert (done.exit_code, "No results yet" in done.stdout) == (0, True)
    assert not (tmp_path / "harness-home" / "results.sqlite").exists()
    assert harness("leaderboard", "--json", "--csv").exit_code == 2


def test_names_stay_text_in_every_format(data):
    names = ["<script>", "=1+1", "[red]x[/blue]", "a|b\n\x1b[2J", "'); DROP TABLE results;--", ":smile:"]
    for name in names:
        record(data, make_solution(name, author=name), [1, 1])
    assert set(rows(data)) == set(names)
    terminal = harness("leaderboard", "--dataset", data).stdout
    assert all(name in terminal for name in [*names[:3], r"a|b\n\x1b[2J", ":smile:"])
    table = list(csv.DictReader(io.StringIO(harness("leaderboard", "--dataset", data, "--csv").stdout)))
    assert {"'=1+1", "<script>"} < {row["solution"] for row in table} and len(table) == len(names)
    text = harness("leaderboard", "--dataset", data, "--markdown").stdout
    assert "<script>" not in text and r"\[red\]" in text and r"a\|b" in text


def test_a_narrow_terminal_keeps_the_figures_and_the_digest(data, monkeypatch, capsys):
    record(data, solution := make_solution("核" * 60), [1, 1])
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    cli(["leaderboard", "--dataset", str(data)], standalone_mode=False)
    line = click.unstyle(capsys.readouterr().out.splitlines()[-1])
    assert cell_len(line) <= 80 and f"@{solution.digest[:8]}" in line
    assert line.split()[-6:] == ["1.00", "1.00", "2/2", "pass", "PASSED", "complete"]


def test_compare_two_solutions_or_two_versions(tmp_path):
    data = make_dataset(tmp_path / "data", sizes=(1, 2, 3, 4))
    old, new = make_solution("mine"), make_solution("mine", source="def run(x):\n    return x + x\n")
    record(data, old, [4, 1, 1, 1])
    record(data, new, [1, 1.01, 2, None])
    record(data, make_solution("theirs"), [2])
    write(tmp_path, {"old.json": old.model_dump_json()})

    def compare(*arguments):
        (found,) = json.loads(harness("compare", *arguments, "--dataset", data, "--json").stdout)[
            "comparisons"
        ]
        return [(pair["speedup"], pair["faster"]) for pair in found["workloads"]]

    expected = [(4, "b"), (1 / 1.01, "tie"), (0.5, "a"), (None, None)]
    assert compare("mine") == expected
    assert compare(f"mine@{old.digest[:8]}", "mine") == compare(tmp_path / "old.json", "mine~0") == expected
    assert compare(write(tmp_path, {"new.json": new.model_dump_json()}) / "new.json") == expected
    assert compare("theirs", "mine")[:2] == [(2, "b"), (None, None)]
    assert "faster on 1, slower on 1 and tied on 1" in harness("compare", "mine", "--dataset", data).stdout
    assert len(harness("compare", "mine", "--dataset", data, "--csv").stdout.splitlines()) == 5
    for arguments, said in [
        ([tmp_path / "old.json"], "These have results: mine@"),
        (["theirs"], "no stored results"),
        (["mien", "theirs"], "Did you mean mine?"),
    ]:
        done = harness("compare", *arguments, "--dataset", data)
        assert (done.exit_code, said in done.stderr) == (2, True)
