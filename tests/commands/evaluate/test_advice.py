"""The brief form of a run, from made-up results."""

import pytest

from harness.commands.evaluate.evaluation import Evaluation
from harness.commands.evaluate.report import EvaluationReport
from harness.dataset.load import open_dataset
from harness.render.report import brief
from harness.schema.result import Finding, Result


@pytest.fixture
def told(project):
    def text(*fields):
        about = {"solution": "k", "definition": "toy", "verdict": "fail"}
        results = [
            Result(**about | {"workload": f"w{n}", "axes": {"n": n}} | f) for n, f in enumerate(fields)
        ]
        return brief(EvaluationReport(Evaluation(open_dataset(str(project.dataset)), results), False, False))

    return text


def test_a_long_build_log_gives_its_first_error(told):
    log = (
        "nvcc -O3 k.cu\n" * 200
        + 'k.cu(7): error: identifier "y" is undefined\n'
        + "k.cu(9): error: more\n" * 200
    )
    text = told({"findings": [Finding(code="build-error", message=log)]})
    assert text.splitlines()[2] == '  k.cu(7): error: identifier "y" is undefined' and "nvcc" not in text


def test_a_time_stands_beside_its_floor_and_failures_come_first(told):
    passed = {"verdict": "pass", "latency_ms": 0.006, "floor_ms": 0.002, "timer": "cupti"}
    text = told(passed, {"findings": [Finding(code="nan", message="NaN\x1b[2J")]})
    assert text.index("[nan]") < text.index("3.00x the floor of 2 µs") and "\x1b" not in text


def test_it_is_cut_at_4000_characters(told):
    text = told(*({"findings": [Finding(code=f"code-{n}", message="x" * 500)]} for n in range(30)))
    assert len(text) == 4000 and text.endswith("has everything]")


def test_every_bundled_definition_is_described_whole(bench):
    for definition in bench.list_dataset(dataset="bundled").to_dict()["definitions"]:
        report = bench.describe_definition(definition["name"], dataset="bundled")
        assert "[cut" not in brief(report) and report.to_dict()["reference"].strip() in str(report)
