"""The Python interface, on one warm Bench."""

import json
import os

import psutil
import pytest

import harness
import toys
from dataset_samples import harness_json
from harness.engine.process.child import Child


def test_a_report_has_the_commands_json_and_text(bench, project, capfd):
    arrived = []
    report = bench.evaluate(
        project.file(), baseline=project.file(name="peer"), on_result=arrived.append, **project.flags
    )
    assert (report.passed, report.exit_status) == (True, 0)
    assert [(r.workload, r.verdict, r.baseline) for r in report.results] == [
        (uuid, "pass", "peer") for uuid in ("w2", "w16", "w300")
    ]
    assert [r.solution for r in arrived] == ["kernel", "peer"] * 3
    document = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (
        document == report.to_dict() and document["results"][0]["latency_ms"] == report.results[0].latency_ms
    )
    assert str(report).endswith("\n3 pass") and "\x1b" not in str(report)
    report.assert_passed()
    assert capfd.readouterr() == ("", "")
    ranked = bench.leaderboard(dataset=project.dataset).to_dict()
    assert ranked == harness_json("leaderboard", "--dataset", project.dataset)[1]
    (row,) = [row for row in ranked["boards"][0]["rows"] if row["solution"] == "kernel"]
    assert row["score"] == pytest.approx(document["summary"]["scores"][0]["score"])


def test_a_failure_is_a_report_and_names_stay_text(bench, project):
    report = bench.evaluate(project.file("return x * 3", name="<b>k"), workload="w2", **project.flags)
    assert (report.passed, report.exit_status) == (False, 1)
    with pytest.raises(AssertionError, match=r"(?s)\[mismatch\].*replay: harness evaluate"):
        report.assert_passed()
    page = report._repr_html_()
    assert "<td>fail</td>" in page and "&lt;b&gt;k" in page and "<b>" not in page


def test_namesakes_are_told_apart(bench, project, tmp_path):
    (tmp_path / "other").mkdir()
    files = [project.file(), project.file("return x + x", name="other/kernel")]
    report = bench.evaluate(*files, workload="w300", **project.flags)
    scores = report.to_dict()["summary"]["scores"]
    assert [score["path"] for score in scores] == list(map(str, files))
    assert [score["digest"] for score in scores] == [result.digests.solution for result in report.results]
    assert all(f"kernel@{s['digest'][:8]} ({s['path']}) on toy" in str(report) for s in scores)


def test_the_referee_outlives_a_run_and_a_solutions_process_does_not(bench, project):
    file = project.file("print(os.getpid(), os.path.dirname(os.environ['TMPDIR'])); return x * 2")
    first, second = (
        bench.evaluate(file, workloads=["w2"], **project.flags).results[0].log.split()[:2] for _ in range(2)
    )
    assert first[1] == second[1] and first[0] != second[0]  # that folder is the referee's
    assert not psutil.pid_exists(int(first[0]))


def test_a_run_that_is_cut_short_leaves_it_usable(bench, project):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bench.evaluate(project.file(), on_result=interrupt, **project.flags)
    assert bench.evaluate(project.file(), workload="w2", **project.flags).passed


def test_evaluate_alone_leaves_no_process(project, monkeypatch):
    monkeypatch.setattr(
        "harness.engine.backends.worker.Child", Child
    )  # a child of ours, as a user's referee is
    before, progress = psutil.Process().children(recursive=True), []
    report = harness.evaluate(
        project.file(),
        workload="w2",
        device=toys.DEVICE,
        on_progress=lambda *p: progress.append(p),
        **project.flags,
    )
    assert report.passed and progress == [(0, 1, "toy"), (1, 1, "toy")]
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"quik": True}, "Did you mean quick?"),
        ({"rtol": float("nan")}, "rtol: should be a finite number"),
        ({"trials": 0}, "trials: should be greater than or equal to 1"),
        ({"judge": "lenient"}, "'strict' or 'official'"),
        ({"workloads": "w17"}, 'starts with "w17"'),
        ({"workload": ["w2"]}, "workloads.0: should be a valid string"),
        ({"dataset": "nowhere"}, "nowhere: no such folder"),
        ({"compile_for": ["h100"]}, "sm_90"),
    ],
)
def test_bad_input_raises_with_a_remedy(bench, project, flags, said):
    with pytest.raises(harness.InputError) as raised:
        bench.evaluate(project.file(), **project.flags | flags)
    assert said in str(raised.value)


def test_a_refused_path_is_bad_input_too(bench):
    with pytest.raises(harness.InputError, match=r"a file, where a folder is needed|exists already"):
        bench.init("gdn_decode_qk4_v8_d128_k_last", os.path.join(__file__, "entry"))
    with pytest.raises(harness.InputError, match="unknown device"):
        harness.Bench(device="tpu")


def test_watch_notices_a_new_file_and_survives_a_broken_one(bench, project, caplog):
    file = project.file("from . import helper; return x * helper.FACTOR")
    reports = bench.watch(file, workload="w2", **project.flags)
    assert not next(reports).passed
    file.with_name("helper.py").write_text("FACTOR = 2\n")
    assert next(reports).passed
    file.write_text("")
    caplog.handler.addFilter(lambda record: record.levelname != "ERROR" or bool(project.file("return x * 3")))
    assert not next(reports).passed
    assert "the file is empty" in caplog.text
