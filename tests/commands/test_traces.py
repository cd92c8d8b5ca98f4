import json
import math
import shutil
from statistics import fmean

import pytest

from entry_samples import harness, leaderboard, make_dataset, make_solution, record, write


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data")


def trace(rows, latency_ms=1.0, solution="theirs", **evaluation):
    evaluation = {
        "status": "PASSED",
        "environment": {"hardware": "H100", "libs": {}},
        "timestamp": "2026-04-10T23:04:28",
        "log": "é\u2028",
        "correctness": {"max_relative_error": 0.1, "max_absolute_error": 0.0, "extra": {"ratio": 1}},
        "performance": {
            "latency_ms": latency_ms,
            "reference_latency_ms": 8.0,
            "speedup_factor": 8 / latency_ms,
        },
    } | evaluation
    workload = {"uuid": f"w{rows}", "axes": {"rows": rows}, "inputs": {"x": {"type": "random"}}}
    return {"definition": "double", "workload": workload, "solution": solution, "evaluation": evaluation}


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def exported():
    return [json.loads(line) for line in harness("traces", "export").stdout.split("\n") if line]


def test_traces_go_in_once_and_come_out_equal(tmp_path):
    errors = {"max_relative_error": "Infinity", "max_absolute_error": "NaN", "extra": None}
    records = [
        trace(2),
        trace(4, status="INCORRECT_NUMERICAL", correctness=errors, performance=None),
        trace(4, status="TIMEOUT", correctness=None, performance=None),
    ]
    write(tmp_path, {"t.jsonl": jsonl(*records)})
    assert "Imported 3 results; 0 already" in harness("traces", "import", tmp_path / "t.jsonl").stdout
    write(tmp_path, {"t.jsonl": "\r\n".join(json.dumps(record, sort_keys=True) for record in records)})
    assert "Imported 0 results; 3 already" in harness("traces", "import", tmp_path / "t.jsonl").stdout
    assert exported() == records
    assert harness("traces", "export", "--out", tmp_path / "t.jsonl").exit_code == 2
    assert harness("traces", "export", "--solution", "nobody").exit_code == 2


def test_bad_lines_are_named_and_good_ones_kept(tmp_path):
    bare = trace(4) | {"solution": None, "evaluation": None}
    write(tmp_path, {"t.jsonl": jsonl(trace(2), bare) + '{"definition": "dou'})
    done = harness("traces", "import", tmp_path / "t.jsonl")
    assert done.exit_code == 2
    assert "t.jsonl:2: a workload, not a result" in done.stderr and "t.jsonl:3: not valid JSON" in done.stderr
    assert exported() == [trace(2)]


def test_imported_rows_rank_apart_by_their_latest_trace_until_a_workload_changes(data):
    record(data, make_solution("ours"), [1, 1])
    older = trace(4, 100.0, timestamp="2026-01-01T00:00:00")
    write(data, {"traces/team/scale/double.jsonl": jsonl(trace(2, 2.0), trace(4, 4.0), older)})
    measured, imported = leaderboard(data)["boards"]
    assert (measured["origin"], imported["origin"], imported["timer"]) == ("measured", "imported", None)
    (row,) = imported["rows"]
    assert (row["solution"], row["score"], row["verdict"], row["official"]) == ("theirs", 3, None, "PASSED")
    file = data / "workloads/scale/double.jsonl"
    file.write_text(file.read_text().replace('"rows": 4', '"rows": 5'))
    assert leaderboard(data)["boards"][1]["rows"][0]["status"] == "stale"


@pytest.mark.parametrize(
    ("first", "second", "latency_ms", "noted"),
    [
        ("2026-01-01T09:00:00-08:00", "2026-01-01T12:00:00Z", 1, False),
        ("2026-01-01 13:00:00", "2026-01-01T12:00:00+00:00", 1, False),
        ("31/01/2026", "01/02/2026", 2, True),
    ],
)
def test_the_latest_trace_is_found_by_its_time_and_not_its_spelling(data, first, second, latency_ms, noted):
    lines = jsonl(trace(2, 1.0, timestamp=first), trace(2, 2.0, timestamp=second))
    (row,) = leaderboard(write(data, {"traces/t.jsonl": lines}))["boards"][0]["rows"]
    assert (row["mean_latency_ms"], "ISO 8601" in str(row["notes"])) == (latency_ms, noted)


@pytest.mark.parametrize("latency_ms", [0, 1e-320, math.inf])
def test_a_trace_with_no_real_time_is_not_ranked(data, tmp_path, latency_ms):
    untimed = trace(4, performance={"latency_ms": latency_ms, "reference_latency_ms": 1e-320})
    write(data, {"traces/t.jsonl": jsonl(trace(2), untimed)})
    (row,) = leaderboard(data, "--html", tmp_path / "page.html")["boards"][0]["rows"]
    assert (row["rank"], row["notes"]) == (None, ["1 workload passed with no time"])


def test_the_official_models_load_what_we_export(data, tmp_path):
    official = pytest.importorskip("flashinfer_bench.data")
    record(data, make_solution("a", source="old"), [9, 9])
    record(data, make_solution("a"), [2, None], reference_latency_ms=10, max_absolute_error=math.inf)
    record(data, make_solution("b"), [None], official="COMPILE_ERROR", log="\udc80")
    record(data, make_solution("c"), [None], official=None, verdict="error")
    record(data, make_solution("d"), [1], edge_case="empty")
    done = harness("traces", "export", "--out", tmp_path / "out.jsonl")
    assert done.stderr.count("Left out") == 3
    traces = [
        official.Trace.model_validate_json(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ]
    assert [t.evaluation.status.value for t in traces] == ["PASSED", "INCORRECT_NUMERICAL", "COMPILE_ERROR"]
    assert traces[0].evaluation.performance.speedup_factor == 5
    assert traces[0].evaluation.environment.libs["timer"] == "cupti"
    assert traces[1].evaluation.correctness.max_absolute_error == math.inf


def test_the_contests_real_traces_import_rank_and_export_equal(real_records, tmp_path):
    march = real_records / "contest-march"
    files = sorted((march / "traces").rglob("*.jsonl"))
    originals = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert "Imported 154 results" in harness("traces", "import", march).stdout
    assert exported() == originals
    for folder in ("definitions", "workloads"):
        shutil.copytree(march / folder, tmp_path / "data" / folder)
    found = leaderboard(tmp_path / "data")
    assert [(b["hardware"], b["origin"], b["workloads"]) for b in found["boards"]] == [
        ("NVIDIA GB200", "imported", 54),
        ("NVIDIA GB200", "imported", 100),
    ]
    for board in found["boards"]:
        own = [t["evaluation"]["performance"] for t in originals if t["definition"] == board["definition"]]
        (row,) = board["rows"]
        assert (row["rank"], row["score"]) == (1, pytest.approx(fmean(p["speedup_factor"] for p in own)))
    assert leaderboard(march)["boards"] == found["boards"]  # the same traces from both places count once


@pytest.mark.parametrize(
    ("option", "right", "wrong"), [("--solution", "ours", "ourz"), ("--definition", "double", "duble")]
)
def test_a_mistyped_name_is_not_left_out_of_an_export_in_silence(data, option, right, wrong):
    record(data, make_solution("ours"), [1, 1])
    done = harness("traces", "export", option, right, option, wrong)
    assert (done.exit_code, done.stdout, f"Did you mean {right}?" in done.stderr) == (2, "", True)
