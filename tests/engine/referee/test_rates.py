"""Bandwidth, TFLOP/s and the floor: from a made-up time to the table, the brief form and the leaderboard."""

import json

import pytest
import torch

import toys
from entry_samples import harness, leaderboard, make_dataset, make_solution, record
from harness.commands.evaluate.evaluation import Evaluation
from harness.commands.evaluate.report import EvaluationReport
from harness.dataset.load import open_dataset
from harness.engine.gpu import timing
from harness.engine.referee.verdict import Work, add_rates
from harness.families import settings_for
from harness.families.tensors import Arithmetic, Case, family_of
from harness.render.report import brief
from harness.schema.result import Environment, Result


@pytest.fixture
def rated(monkeypatch):
    """A call of 2 ms that moves 3 GB, where a copy does 3000 GB/s and a product 1000 TFLOP/s."""
    monkeypatch.setattr(timing, "matmul_tflop_s", {torch.float8_e4m3fn: 1000.0}.get)

    def result(flops, dtype=torch.float8_e4m3fn, copy_gb_s=3000.0):
        about = {"solution": "k", "definition": "toy", "workload": f"w{flops}", "axes": {}, "verdict": "pass"}
        made = Result(**about, latency_ms=2.0, timer="cupti", environment=Environment(copy_gb_s=copy_gb_s))
        add_rates(made, Work(3 * 10**9, Arithmetic(int(flops), dtype)))
        return made

    return result


def test_the_floor_is_the_longer_of_the_two(rated):
    results = (
        rated(0),
        rated(5e11),
        rated(1.5e12),
        rated(1.5e12, torch.float32),
        rated(1.5e12, copy_gb_s=None),
    )
    assert [(r.bound, r.floor_ms, r.tflop_s, r.matmul_share) for r in results] == [
        ("memory", 1, 0, 0),
        ("memory", 1, 250, 0.25),
        ("arithmetic", 1.5, 750, 0.75),
        ("memory", 1, 750, None),
        (None, None, 750, None),
    ]


def test_a_rate_is_shown_only_where_arithmetic_is_the_bound(rated, project):
    def report(*results):
        return EvaluationReport(Evaluation(open_dataset(str(project.dataset)), list(results)), False, False)

    both, small = report(rated(5e11), rated(1.5e12)), report(rated(5e11))
    rows = [line.split()[-2:] for line in str(both).splitlines() if line.startswith("w")]
    assert rows[1:] == [["-", "-"], ["750", "75%"]]
    assert "750 TFLOP/s on the 1 workload bound by arithmetic" in brief(both)
    assert "TFLOP" not in str(small) + brief(small)


def test_the_leaderboard_gives_the_rate_on_the_largest_workload(tmp_path):
    data = make_dataset(tmp_path / "data")
    (file,) = data.glob("definitions/*/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"op_type": "gemm"}))
    record(data, make_solution("dense"), [1, 2], floor_ms=1.5, tflop_s=750.0, bound="arithmetic")
    record(data, make_solution("dense"), [1], floor_ms=0.5, tflop_s=111.0, bound="arithmetic")
    record(data, make_solution("thin"), [3, 3], floor_ms=1.0, tflop_s=222.0, bound="memory")
    assert [row["tflop_s"] for row in leaderboard(data)["boards"][0]["rows"]] == [750, None]
    table = harness("leaderboard", "--dataset", data, "--html", tmp_path / "page.html").stdout
    assert "TFLOP/s" in table and " 750 " in table
    assert 'data-value="750.0">750<' in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("op_type", "b_columns", "flops"), [("gemm", 7, 210), ("gemm", 6, None), ("toy", 7, None)]
)
def test_a_gemm_counts_its_product(op_type, b_columns, flops):
    definition = toys.doubling(op_type=op_type)
    case = Case({"a": torch.ones(3, 7), "b": torch.ones(5, b_columns)}, [torch.ones(3, 5)])
    counted = family_of(definition, settings_for(definition)).arithmetic(case)
    assert counted == (flops and (flops, torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_product_is_measured(dtype):
    if dtype.itemsize == 1 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    assert 10 < timing.matmul_tflop_s(dtype) < 20_000
