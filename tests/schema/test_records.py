import json
import math

import pytest

from dataset_samples import REFERENCE, definition, solution, trace, workload, write
from harness.files.reading import jsonl_lines, parse_model, read_model
from harness.formats import read_solution
from harness.formats.flashinfer.trace import Trace
from harness.schema import python_source
from harness.schema.definition import Definition
from harness.schema.errors import InputError
from harness.schema.solution import Solution
from harness.schema.workload import RandomInput, SafetensorsInput, ScalarInput, Workload


def digest(**changes):
    return Definition(**definition(**changes)).digest


def test_axes_bind_and_shapes_follow():
    scale = Definition(**definition())
    assert scale.bind({"rows": 3, "width": 99, "stray": 1}) == {"rows": 3, "width": 8, "two": 2}
    assert scale.shape_of(scale.inputs["x"], {"rows": 3}) == (3, 8)
    assert scale.shape_of(scale.inputs["scale"], {}) is None
    with pytest.raises(InputError, match='axis "rows" is not set'):
        scale.shape_of(scale.inputs["x"], {})


@pytest.mark.parametrize(
    "changes",
    [
        {"description": "Other words."},
        {"tags": ["status:verified"]},
        {"constraints": []},
        {"reference": "import torch\ndef run(x,offsets,scale): return (\n  x*scale) + 1"},
        {"reference": '"""A module docstring."""\n' + REFERENCE.replace("Scale the", "Grow the")},
        {"axes": dict(reversed(definition()["axes"].items()))},
    ],
)
def test_definition_digest_is_blind_to_cosmetics(changes):
    assert digest(**changes) == digest()


@pytest.mark.parametrize(
    "changes",
    [
        {"reference": REFERENCE.replace("+ 1", "- 1")},
        {"reference": REFERENCE.replace("+ 1", "+ 1.")},
        {"reference": REFERENCE.replace("+ 1", "+ True")},
        {"reference": REFERENCE.replace("x * scale + 1", "x * (scale + 1)")},
        {"inputs": dict(reversed(definition()["inputs"].items()))},
        {"outputs": {"y": {"shape": ["rows", "width"], "dtype": "float16"}}},
        {"axes": definition()["axes"] | {"width": {"value": 9}}},
        {"op_type": "sampling"},
    ],
)
def test_definition_digest_sees_what_matters(changes):
    assert digest(**changes) != digest()


@pytest.mark.parametrize(
    "one, other",
    [
        ("x[a:]", "x[:a]"),
        ("if a:\n  b()\nc()", "if a:\n  b()\n  c()"),
        ("f(a, b=1)", "f(a, c=1)"),
        ("{**a, b: c}", "{b: c, **a}"),
        ("f(None)", "f()"),
    ],
)
def test_code_digest_keeps_structure(one, other):
    assert python_source.code_digest(one) != python_source.code_digest(other)


def test_code_digest_is_the_same_in_every_release_and_python():
    source = "class A:\n  def f(self, *a, b=1e-6):\n    return f'{b:>{a}} é' if a else lambda: b'x'\n"
    assert (
        python_source.code_digest(source)
        == "1d5cf427ce0678de030a113e62321ba88b0d9ccfa46a3466182d311ebddf209d"
    )


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"reference": "def main(): pass"}, "no top-level `def run`"),
        ({"reference": "def run(:\n"}, "not valid Python"),
        ({"reference": "def run(): return " + "-" * 100_000 + "1"}, "not valid Python"),
        ({"outputs": {"y": {"shape": ["row"], "dtype": "float32"}}}, "Did you mean rows?"),
        ({"outputs": {"y": {"shape": [], "dtype": "bfloat"}}}, "Did you mean bfloat16?"),
        ({"outputs": {"x": {"shape": [], "dtype": "bool"}}}, "both an input and an output"),
        ({"axes": {"rows": {"type": "const"}}}, 'needs a "value"'),
        ({"constraints": ["rows =="]}, "not valid Python"),
    ],
)
def test_bad_definitions_are_explained(tmp_path, changes, words):
    with pytest.raises(InputError) as caught:
        read_model(write(tmp_path / "d.json", definition(**changes)), Definition)
    assert words in str(caught.value)


def test_input_types_are_inferred_and_scalars_keep_their_type():
    inputs = {"a": {}, "b": {"value": 1}, "c": {"value": 1.0}, "d": {"value": True}}
    inputs["e"] = {"path": "blob\\x.safetensors", "tensor_key": "k"}
    loaded = Workload.model_validate_json(Workload(uuid="u", axes={}, inputs=inputs).model_dump_json())
    assert loaded.input("a") == loaded.input("unlisted") == RandomInput()
    assert [repr(loaded.inputs[name].value) for name in "bcd"] == ["1", "1.0", "True"]
    assert loaded.inputs["e"] == SafetensorsInput(path="blob/x.safetensors", tensor_key="k")
    assert ScalarInput.model_validate_json(ScalarInput(value=-math.inf).model_dump_json()).value == -math.inf


def test_half_a_tensor_input_is_not_taken_for_random(tmp_path):
    path = write(tmp_path / "w.jsonl", [workload("a", 2, x={"path": "p", "tensorkey": "x"})])
    with pytest.raises(InputError) as caught:
        read_model(path, Trace)
    error = caught.value
    assert 'Is "tensorkey" meant to be "tensor_key"?' in str(error)


@pytest.mark.parametrize(
    "path", ["../a.py", "lib/../../a.py", "..\\a.py", "/tmp/a.py", "C:\\a.py", "C:a.py", "\\\\host\\a.py"]
)
def test_sources_cannot_leave_their_folder(tmp_path, path):
    record = solution()
    record["sources"].append({"path": path, "content": "x"})
    with pytest.raises(InputError, match="leaves the solution's folder"):
        read_solution(write(tmp_path / "s.json", record))


@pytest.mark.parametrize("path, words", [("./main.py", "twice"), ("main.py/a.py", "a file and a folder")])
def test_sources_cannot_clash(tmp_path, path, words):
    record = solution()
    record["sources"].append({"path": path, "content": "x"})
    with pytest.raises(InputError, match=words):
        read_solution(write(tmp_path / "s.json", record))


def test_solution_hashes():
    one = Solution(**solution())
    passing = Solution(**solution(spec=solution()["spec"] | {"destination_passing_style": True}))
    assert one.digest == Solution(**solution(name="other", author="them")).digest
    assert len({one.digest, passing.digest, Solution(**solution(body="return x")).digest}) == 3
    assert (one.entry_file, one.entry_symbol) == ("main.py", "run")


def test_trace_writes_non_finite_errors_as_strings():
    errors = {"max_absolute_error": math.inf, "max_relative_error": "NaN"}
    text = Trace(**trace("INCORRECT_NUMERICAL", correctness=errors)).model_dump_json()
    written = json.loads(text)["evaluation"]["correctness"]
    assert (written["max_absolute_error"], written["max_relative_error"]) == ("Infinity", "NaN")
    assert Trace.model_validate_json(text).evaluation.correctness.max_absolute_error == math.inf


@pytest.mark.parametrize("status", ["PASSED", "TIMEOUT"])
def test_trace_blocks_must_fit_the_status(status):
    with pytest.raises(ValueError, match=f"status {status}"):
        Trace(**trace(status, correctness={}))


def test_real_records_read_as_the_official_tool_reads_them(real_records):
    official = pytest.importorskip("flashinfer_bench.data")
    definitions = sorted(real_records.glob("*/definitions/*/*.json"))
    assert len(definitions) > 50
    for path in definitions:
        ours, theirs = read_model(path, Definition), official.Definition.model_validate_json(path.read_text())
        assert official.Definition.model_validate_json(ours.model_dump_json()) == theirs
    for path in real_records.glob("*/*/*/*.jsonl"):
        lines = path.read_text().split("\n")
        for number, text in jsonl_lines(path):
            ours = parse_model(text, Trace, path, number)
            theirs = official.Trace.model_validate_json(lines[number - 1])
            assert official.Trace.model_validate_json(ours.model_dump_json()) == theirs
