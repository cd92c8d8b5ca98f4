"""`Bench.score`, on real processes."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
from entry_samples import harness as command
from harness.engine.engine import Engine
from harness.files import caches
from harness.solutions.native_syntax import starts_with_include

RIGHT = "def run(x):\n    return x * 2\n"
QUICKLY = {"trials": 1, "iterations": 3}


def test_every_source_gets_its_own_score_in_order(bench, project):
    expected = [
        (RIGHT, "pass", "3 of 3 workloads passed"),
        ("", "fail", "empty"),
        (RIGHT.replace("2", "3"), "fail", "[mismatch]"),
        (None, "fail", "not a solution"),
        ("def run(x:\n", "fail", "SyntaxError"),
        ("import made_up_kernels\n" + RIGHT, "fail", "there is no package `made_up_kernels`"),
        ("def run(x):\n    __import__('made_up.ops')\n", "fail", "there is no package `made_up`"),
        ("def run(x):\n    return '\udc80'\n", "fail", ""),
        ("import os\ndef run(x):\n    os.abort()\n", "fail", "[crash]"),
        (project.file("return x + x"), "pass", "mean speedup"),
        (RIGHT, "pass", "3 of 3"),
    ]
    scores = bench.score((source for source, *_ in expected), **project.flags, **QUICKLY)
    assert [score.verdict for score in scores] == [verdict for _, verdict, _ in expected]
    assert [
        said for score, (*_, said) in zip(scores, expected, strict=True) if said not in score.feedback
    ] == []
    assert [score.reward for score in scores[1:-2]] == [0] * 8 and scores[1].speedup is None
    first = scores[0]
    assert first.reward == first.speedup == pytest.approx(sum(r.speedup for r in first.results) / 3)
    assert scores[-1].results == first.results and {r.baseline for r in first.results} == {"reference"}
    assert scores.exit_status == 1 and len(json.loads(json.dumps(scores.to_dict()))["scores"]) == len(
        expected
    )


def test_a_batch_shares_one_time_of_the_baseline(bench, project):
    """So rewards rank as times do."""
    hangs = "def run(x):\n    while True: pass\n"
    sources = [hangs, *(f"{RIGHT}# {n}\n" for n in range(6))]
    hung, *scores = bench.score(sources, timeout=3, **project.flags, **QUICKLY)
    assert hung.reward == 0 and [len(score.results) for score in scores] == [3] * 6
    for results in zip(*(score.results for score in scores), strict=True):
        ((name, baseline_ms),) = {(r.baseline, r.baseline_latency_ms) for r in results}
        assert name == "reference" and [r.speedup for r in results] == [
            baseline_ms / r.latency_ms for r in results
        ]


def test_a_shared_baseline_that_is_wrong_gives_no_reward(bench, project):
    sources, wrong = [f"{RIGHT}# {n}\n" for n in range(5)], project.file("return x * 3", name="wrong")
    scores = bench.score(sources, baseline=wrong, workload="w2", **project.flags, **QUICKLY)
    assert {(score.verdict, score.reward, "baseline did not pass" in score.feedback) for score in scores} == {
        ("pass", None, True)
    }


@pytest.mark.parametrize(
    ("devices", "ray", "shared"),
    [
        ([], None, True),
        (["cuda:1"], None, True),
        (["all"], None, False),
        (["cuda:0, cuda:1"], None, False),
        (["cuda:0", "cuda:1"], None, False),
        ([], "auto", False),
    ],
)
def test_no_baseline_is_shared_between_devices(devices, ray, shared):
    assert Engine(None, devices, ray, None, on=None if ray else "ssh://far").has_one_device == shared


def test_a_machine_at_fault_gives_no_reward(bench, project):
    (score,) = bench.score(["import tilelang\n" + RIGHT], workload="w2", **project.flags)
    if score.verdict == "pass":
        pytest.skip("tilelang is installed")
    assert (score.verdict, score.reward, "pip install tilelang" in score.feedback) == ("error", None, True)


def test_a_hang_costs_one_timeout_and_fail_fast_stops_only_its_own(bench, project):
    sources = ["def run(x):\n    while True: pass\n", RIGHT.replace("2", "3"), RIGHT]
    scores = bench.score(sources, timeout=3, **project.flags, **QUICKLY)
    assert [(s.verdict, len(s.results)) for s in scores] == [("fail", 1), ("fail", 3), ("pass", 3)]
    files = [project.file("return x * 3", name="wrong"), project.file()]
    report = bench.evaluate(*files, fail_fast=True, **project.flags, **QUICKLY)
    assert [result.solution for result in report.results] == ["wrong", *["kernel"] * 3]
    assert report.to_dict()["summary"]["not_run"] == 2


@pytest.mark.gpu
def test_a_kernel_that_hangs_the_gpu_costs_other_lanes_no_time(bench, project):
    spins = (
        "import triton, triton.language as tl\n@triton.jit\ndef spin(x):\n"
        "    while tl.load(x, volatile=True) < 1e30:\n        pass\n"
        "def run(x):\n    spin[(1,)](x)\n    return x * 2\n"
    )
    hung, *rest = bench.score([spins, *(f"{RIGHT}# {n}\n" for n in range(5))], timeout=6, **project.flags)
    assert "[timeout]" in hung.feedback and len(hung.results) == 1
    assert [0.8 < (score.reward or 0) < 1.25 for score in rest] == [True] * 5  # each is the reference


@pytest.mark.gpu
def test_in_a_batch_only_what_uses_one_stream_is_timed_with_one_queue(project):
    says = "import os, torch\ndef run(x):\n    print(os.getenv('CUDA_DEVICE_MAX_CONNECTIONS', 'all'))\n"
    forks = says + (
        "    main, side = torch.cuda.current_stream(), torch.cuda.Stream()\n    side.wait_stream(main)\n"
        "    with torch.cuda.stream(side):\n        y = x * 2\n    main.wait_stream(side)\n    return y\n"
    )
    plain = [f"{says}    return x * 2  # {n}\n" for n in range(7)]
    with harness.Bench() as bench:
        scores = bench.score([*plain[:4], forks, *plain[4:]], **project.flags)[4:6]
    queues = [{word for result in score.results for word in result.log.split()} for score in scores]
    assert ([score.verdict for score in scores], queues) == (["pass"] * 2, [{"all"}, {"1"}])


def test_calls_run_together_and_one_is_timed_at_a_time(project, tmp_path):
    def source(own, other):
        return (
            f"import os, time\nopen({str(tmp_path / own)!r}, 'w').close()\n"
            f"while not os.path.exists({str(tmp_path / other)!r}): time.sleep(0.01)\n"
            "def run(x):\n    print(time.monotonic()); time.sleep(0.01)\n    return x * 2\n"
        )

    flags = project.flags | {"workload": "w2", "trials": 1, "iterations": 10, "timeout": 60}
    with harness.Bench(device="cpu", allow_write=tmp_path) as bench, ThreadPoolExecutor(2) as threads:
        scores = list(threads.map(lambda pair: bench.score([source(*pair)], **flags)[0], ["ab", "ba"]))
    assert [score.verdict for score in scores] == ["pass"] * 2
    first, second = sorted(list(map(float, score.results[0].log.split()))[1:11] for score in scores)
    assert first[-1] < second[0] < time.monotonic()


def test_a_reference_as_text_cannot_reach_the_caches(bench, tmp_path):
    caches.reference_folder().mkdir(parents=True)
    planted = caches.reference_folder() / "planted"
    flags = {"input": "x:f32[M,4]", "axis": "M=2", **QUICKLY}
    scores = bench.score([RIGHT, RIGHT.replace("2", "3")], reference=harness.Source(RIGHT), **flags)
    assert [score.verdict for score in scores] == ["pass", "fail"]
    if "files" not in scores[0].results[0].environment.sandbox:
        pytest.skip("this kernel has no Landlock")
    with pytest.raises(harness.InputError, match="allow-write"):
        bench.score([RIGHT], reference=harness.Source(f"open({str(planted)!r}, 'w')\n{RIGHT}"), **flags)
    assert not planted.exists()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_native_source_is_built_as_such(bench, project):
    text = "#include <nothing.h>\nvoid run(int x, int y) {}\nTVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);\n"
    scores = bench.score([text, "#include <a.h>\n"], language="cpp", workload="w2", **project.flags)
    assert "nothing.h" in scores[0].feedback and "exported as `run`" in scores[1].feedback


@pytest.mark.parametrize(
    ("text", "is_cuda"),
    [
        ("\ufeff// a\n/* b\n*/\n#pragma once\n\n# include <cuda.h>\n", True),
        ('# a comment\nimport torch\nsource = """\n#include <cuda.h>\n"""\n', False),
        ("# include the bias\ndef run(x): ...", False),
    ],
)
def test_cuda_is_known_by_its_first_include(text, is_cuda):
    assert starts_with_include(text) == is_cuda


def test_the_callers_own_mistakes_are_raised(bench, project, tmp_path):
    (tmp_path / "bare.cc").write_text("void run();")
    for sources, flags, said in [
        ([tmp_path / "bare.cc"], {}, "bare file names no definition"),
        ([RIGHT], {"definition": "tou", "dataset": project.dataset}, "Did you mean toy"),
        ([RIGHT], {}, "names no definition"),
        ([tmp_path / "gone.py"], project.flags, "no such solution"),
        ([RIGHT], project.flags | {"workload": "w7"}, "w7"),
    ]:
        with pytest.raises(harness.InputError, match=said):
            bench.score(sources, **flags)
    assert list(bench.score([], **project.flags)) == []


def test_on_the_command_line_sources_are_files(project, tmp_path):
    (tmp_path / "empty.py").touch()
    done = command("score", tmp_path / "empty.py", *project(), "--workload", "w2", "--json")
    assert (done.exit_code, [s["verdict"] for s in json.loads(done.stdout)["scores"]]) == (
        1,
        ["fail", "pass"],
    )
