"""The reference is judged first, and a broken one never counts against a candidate."""

import pytest
import torch

import toys
from harness.engine.referee.inputs import InputMaker
from harness.families.tensors import family_of
from harness.schema.definition import DTYPE_BYTES
from toys import codes

WORKLOAD = toys.workload(n=8)
DOUBLES = toys.solution("def run(x):\n    return x * 2\n", toys.doubling())


def reference_of(worker, body, **settings):
    definition = toys.doubling(f"import os, sys, torch\ndef run(x):\n    {body}\n")
    return worker.run(toys.job(definition, WORKLOAD, **settings)).reference


@pytest.mark.parametrize(
    ("body", "verdict", "code", "said"),
    [
        ("assert len(x) == 3", "invalid", "reference-error", "reference:3: assert len(x) == 3"),
        ("raise ValueError(os.fsdecode(b'bad \\xff name'))", "invalid", "reference-error", "bad ? name"),
        ("sys.exit(0)", "invalid", "reference-error", "SystemExit"),
        ("return x, x", "invalid", "reference-error", "the outputs are (y)"),
        ("return x + torch.randn_like(x)", "invalid", "reference-fails-itself", "fails its own test"),
        ("import a_package_nobody_has", "error", "missing-tool", "a_package_nobody_has"),
        ("return torch.empty(1 << 50, device=x.device)", "error", "out-of-memory", "allocate"),
        ("os.abort()", "invalid", "reference-error", "SIGABRT"),
        ("while True: print('x' * 9999)", "invalid", "reference-timeout", "raise --timeout"),
        pytest.param(
            "return x[torch.tensor([99] * 8, device=x.device)]",
            "invalid",
            "reference-error",
            "assert",
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_a_broken_reference_costs_one_workload(worker, body, verdict, code, said):
    report = reference_of(worker, body, timeout_s=2 if "while" in body else 60)
    assert (report.verdict, codes(report)) == (verdict, [code])
    assert said in report.findings[0].message
    assert len(report.log) < 100_000
    assert reference_of(worker, "return x * 2").verdict == "pass"


def test_a_nan_reference_is_invalid_though_the_contest_passes_anything(worker):
    definition = toys.doubling("def run(x):\n    y = x * 2\n    y[5:] = float('nan')\n    return y\n")
    (result,) = worker.run(toys.job(definition, WORKLOAD, DOUBLES)).results
    assert (result.verdict, result.official, codes(result)) == ("invalid", "PASSED", ["reference-nan"])
    assert (result.findings[0].token, result.latency_ms) == (5, None)


def test_a_correct_minus_infinity_passes_though_the_contest_rejects_it(worker):
    source = "def run(x):\n    y = x * 2\n    y[0] = -float('inf')\n    return y\n"
    definition = toys.doubling(source)
    (result,) = worker.run(toys.job(definition, WORKLOAD, toys.solution(source, definition))).results
    assert (result.verdict, result.official) == ("pass", "INCORRECT_NUMERICAL")
    assert codes(result, "warning") == ["official-rejects", "reference-fails-itself"]


def test_a_reference_that_overwrites_its_input_does_not_spoil_the_candidates(worker):
    definition = toys.doubling("def run(x):\n    return x.mul_(2)\n")
    (result,) = worker.run(toys.job(definition, WORKLOAD, DOUBLES)).results
    assert (result.verdict, result.official) == ("pass", None)
    assert codes(result, "warning") == ["reference-spoils-input"]


def test_a_candidate_is_not_given_unseen_values_that_the_reference_refuses(worker, tmp_path):
    source = "def run(x):\n    assert (x.diff(dim=0) > 0).all()\n    return x * 2\n"
    definition = toys.doubling(source)
    workload = toys.stored(WORKLOAD, tmp_path / "sorted", x=torch.arange(512.0).view(8, 64))
    (result,) = worker.run(toys.job(definition, workload, toys.solution(source, definition))).results
    assert (result.verdict, result.official, codes(result, "warning")) == ("pass", "PASSED", ["not-audited"])


@pytest.mark.parametrize("rows", [2, 4])
def test_unseen_values_move_every_stored_row(tmp_path, rows):
    definition = toys.definition("def run(x): pass", {"x": ("float32", "n")}, {"y": ("float32", "n")})
    x = torch.arange(float(rows))
    job = toys.job(definition, toys.stored(toys.workload(n=rows), tmp_path / "x", x=x))
    maker = InputMaker(job, family_of(definition, job.settings), "cpu")
    for label in "abcdefgh":
        moved = maker.unseen(label, {})["x"]
        assert (moved != x).all() and torch.equal(moved.sort().values, x)


def test_destinations_that_the_contest_cannot_size_are_foreseen(worker):
    inputs = {"x": ("float32", "n"), "count": ("int32", None)}
    definition = toys.definition("def run(x, count): return x[:count] * 2", inputs, {"y": ("float32", "m")})
    source = "def run(x, count, y): y.copy_(x[:count] * 2)"
    solution = toys.solution(source, definition, destination_passing=True)
    workload = toys.workload(n=8, m=3, scalars={"count": 3})
    (result,) = worker.run(toys.job(definition, workload, solution)).results
    assert (result.verdict, result.official) == ("pass", "RUNTIME_ERROR")
    (finding,) = result.findings
    assert finding.code == "official-rejects" and "no input has the axis 'm'" in finding.message


def test_a_reference_may_return_a_numpy_number(worker):
    source = "def run(x): return x.cpu().numpy().sum()"
    definition = toys.definition(source, {"x": ("float32", "n")}, {"y": ("float32", None)})
    report = worker.run(toys.job(definition, WORKLOAD)).reference
    assert (report.verdict, report.findings) == ("pass", [])


def test_a_broken_constraint_only_warns(worker):
    report = worker.run(toys.job(toys.doubling(constraints=["n > 100"]), WORKLOAD)).reference
    assert (report.verdict, codes(report, "warning")) == ("pass", ["broken-constraint"])


def test_every_dtype_and_kind_of_value_crosses_both_ways(worker):
    inputs = {f"x_{name}": (name, "n", "n") for name in DTYPE_BYTES}
    inputs |= {
        "point": ("float32",),
        "empty": ("float32", "none"),
        "number": ("int32", None),
        "flag": ("bool", None),
    }
    outputs = {f"y_{name}": spec for name, spec in inputs.items()}
    source = f"""
        import torch
        def run({", ".join(inputs)}):
            assert type(number) is int and flag is True
            values = [{", ".join(inputs)}]
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in values]
    """
    definition = toys.definition(source, inputs, outputs)
    workload = toys.workload(n=5, none=0, scalars={"flag": True})
    outcome = worker.run(toys.job(definition, workload, toys.solution(source, definition)))
    (result,) = outcome.results
    assert (result.verdict, result.official, result.max_absolute_error) == ("pass", "PASSED", 0), result.log
