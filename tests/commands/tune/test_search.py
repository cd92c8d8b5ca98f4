"""The search's decisions, on a stand-in for the processes; and one real search."""

import errno
import os
import time
from pathlib import Path

import pytest

import harness
from dataset_samples import harness_json
from harness.commands.tune import constants
from harness.dataset.load import open_dataset
from harness.engine.backends.local import LocalBackend
from harness.files import writing
from harness.schema.result import Environment, Finding, ReferenceReport
from harness.solutions.resolve import resolve_entries

KERNEL = "A = 1\ndef run(x):\n    return x * 2\n"


@pytest.fixture
def tuned(project, monkeypatch):
    """`cost(A, n, round)` gives a time, or None for a failure."""
    calls = []

    def tune(cost, values, **flags):
        def run(_backend, jobs, _deadline):
            for job in jobs:
                outcome = job.abandoned(ReferenceReport(verdict="pass"), Environment())
                for solution, result in zip(job.entrants, outcome.results, strict=True):
                    key = int(solution.sources[0].content.split()[2]), job.workload.axes["n"], job.task
                    calls.append(key)
                    result.latency_ms, result.timer = cost(*key[:2], calls.count(key)), "cupti"
                    if result.latency_ms is None:
                        result.verdict, result.findings = "fail", [Finding(code="mismatch", message="wrong")]
                yield job, outcome

        monkeypatch.setattr(LocalBackend, "run", run)
        monkeypatch.setattr(LocalBackend, "start", lambda *_: None)
        (file := project.file()).write_text(KERNEL)
        with harness.Bench() as bench:
            return bench.tune(file, params={"A": values}, write=True, **project.flags, **flags)

    tune.calls, tune.text = calls, lambda: (project.dataset.parent / "kernel.py").read_text()
    return tune


def test_the_best_overall_and_of_each_size(tuned):
    times = {1: (10, 10, 10), 2: (4, 10, 20), 3: (9, 9, 9), 4: (11, 10.1, 5)}
    report = tuned(lambda a, n, _: times[a][(2, 16, 300).index(n)], [1, 2, 3, 4])
    found = report.to_dict()
    assert (found["best"], found["speedup"]) == ({"A": 2}, pytest.approx(4 / 3))
    assert [band["best"] for band in found["bands"]] == [{"A": 2}, {"A": 3}, {"A": 4}]
    assert [v["latency_ms"] for v in found["variants"]] == pytest.approx([10, 34 / 3, 9, 8.7])
    assert tuned.text() == KERNEL.replace("1", "2") and "Best: A=2, 1.333x" in str(report)


@pytest.mark.parametrize(
    "cost", [lambda a, n, _: 10 - 0.1 * (a == 2), lambda a, n, r: 5 if a == 2 and r < 3 else 10]
)
def test_neither_noise_nor_luck_is_a_gain(tuned, cost):
    report = tuned(cost, [2, 3])
    assert (report.to_dict()["best"], report.exit_status, tuned.text()) == (None, 0, KERNEL)


def test_a_wrong_variant_is_dropped_at_once_and_never_timed(tuned):
    report = tuned(lambda a, n, _: None if a == 2 and n >= 16 else 10 / a, [2, 3])
    assert [call for call in tuned.calls if call[0] == 2] == [(2, 2, "describe"), (2, 16, "describe")]
    assert [v["verdict"] for v in report.to_dict()["variants"]] == ["fail", "pass"]
    assert "[mismatch] wrong" in str(report) and report.to_dict()["best"] == {"A": 3}


def test_a_winner_that_fails_at_the_end_gives_way(tuned):
    assert tuned(lambda a, n, r: None if (a, r) == (3, 3) else 10 / a, [2, 3]).to_dict()["best"] == {"A": 2}


def test_a_wrong_original_is_replaced_and_with_no_pass_the_status_is_1(tuned):
    assert tuned(lambda a, n, _: None if a == 1 else a, [3, 2]).to_dict()["best"] == {"A": 2}
    assert tuned(lambda a, n, _: None, [4, 5]).exit_status == 1


def test_a_real_search_survives_a_crash_and_a_hang_and_stores_nothing(project):
    (file := project.file()).write_text(
        "import os, time\nDELAY = 0.08\ndef run(x):\n    DELAY < 0 and os._exit(1)\n    time.sleep(DELAY)\n"
        "    return x * 2\n"
    )
    arguments = [
        file,
        "--dataset",
        project.dataset,
        "--definition",
        "toy",
        "--workload",
        "w2",
        "--device",
        "cpu",
    ]
    status, found = harness_json(
        "tune", *arguments, "--param", "DELAY=-1,0.01,999", "--timeout", 6, "--write"
    )
    assert (status, found["best"]) == (0, {"DELAY": 0.01}) and "DELAY = 0.01\n" in file.read_text()
    assert [(v["cause"] or "")[:7] for v in found["variants"]] == ["[crash]", "", "[timeou"]
    assert harness_json("leaderboard", "--dataset", project.dataset)[1]["boards"] == []


def test_the_budget_ends_a_variant_that_hangs(project):
    start = time.monotonic()
    source = harness.Source("import time\nS = 998\ndef run(x):\n    time.sleep(S)\n", definition="toy")
    with harness.Bench(project.dataset) as own:
        report = own.tune(source, param="S=999", budget=2)
    assert time.monotonic() - start < 200  # not the timeout's 300
    assert (report.exit_status, report.to_dict()["variants"][0]["verdict"]) == (3, None)
    assert "budget ran out" in str(report)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({}, "nothing to vary"),
        ({"param": "B=1"}, "It has A."),
        ({"params": {"A": list(range(1001))}}, "over the limit of 1,000"),
        ({"param": "A=1", "write": True}, "own source files"),
    ],
)
def test_bad_input_is_refused_before_any_run(bench, project, flags, said):
    with pytest.raises(harness.InputError) as raised:
        bench.tune(harness.Source(KERNEL), **project.flags, **flags)
    assert said in str(raised.value)


def test_writing_keeps_the_file_with_its_owner_and_its_other_names(tuned, project, tmp_path):
    os.link(file := project.file(), tmp_path / "linked.py")
    owner = 1234 if os.geteuid() == 0 else os.geteuid()
    os.chown(file, owner, -1)
    tuned(lambda a, n, _: 10 / a, [200])
    assert (tmp_path / "linked.py").read_text() == KERNEL.replace("1", "200")
    assert (file.stat().st_uid, file.stat().st_nlink) == (owner, 2)


def test_a_write_that_fails_half_way_is_undone_and_still_names_the_best(tuned, monkeypatch):
    def overwrite(path, content):
        if content == KERNEL.encode():
            return real(path, content)
        path.write_bytes(content[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    real = writing._overwrite
    monkeypatch.setattr(writing, "_overwrite", overwrite)
    with pytest.raises(harness.InputError, match=r"kernel.py: No space left on device\n  The best was A=2,"):
        tuned(lambda a, n, _: 10 / a, [2])
    assert tuned.text() == KERNEL


def test_a_workload_that_cannot_be_read_is_named(tuned, project):
    with (project.dataset / "workloads/toy.jsonl").open("a") as file:
        file.write("{\n")
    report = tuned(lambda a, n, _: 10 / a, [2])
    assert report.exit_status == 3 and "toy.jsonl:4" in str(report)


def test_a_file_whose_name_starts_like_the_bundled_entries_can_be_written(project, monkeypatch):
    monkeypatch.chdir(project.dataset.parent)
    (file := Path("bundled_copy.py")).write_text(KERNEL)
    (entry,) = resolve_entries([file], open_dataset(str(project.dataset)), ["toy"])
    constants.require_writable(entry)
    assert constants.write(entry, {constants.find(entry, "A"): "2"}) == [file]
    assert file.read_text() == KERNEL.replace("1", "2")
