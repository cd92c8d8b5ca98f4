import subprocess
import sys

import numpy as np
import pytest
import torch

from dataset_samples import (
    POINTER,
    REFERENCE,
    definition,
    harness,
    harness_json,
    solution,
    tensors,
    workload,
    write,
    write_dataset,
)
from harness.dataset.constraints import broken_constraints
from harness.schema.definition import Definition


def test_a_clean_dataset_has_no_faults(tmp_path):
    for spec in (write_dataset(tmp_path), "bundled"):
        result = harness("dataset", "check", spec, "--strict")
        assert result.exit_code == 0 and "no faults" in result.stdout


def test_every_fault_is_found_in_one_pass(tmp_path):
    misspelt, axis = workload("misspelt", 2), workload("axis", 2)
    misspelt["workload"]["inputs"]["ofsets"] = misspelt["workload"]["inputs"].pop("offsets")
    axis["workload"]["axes"] = {"row": 2}
    expected = [
        ("{oops", "record", "not valid JSON"),
        (workload("fine", 2), None, None),
        (workload("fine", 2), "record", "already taken"),
        (workload("orphan", 2, name="scale_w9"), "record", "Did you mean scale_w8?"),
        (workload("result", 2) | {"solution": "mine"}, "record", "holds a result"),
        (misspelt, "unknown-input", "Did you mean offsets?"),
        (axis, "missing-axis", 'Is "row" meant to be "rows"?'),
        (workload("gone", 2, "blobs/gone.safetensors"), "blob", "blob/gone.safetensors?"),
        (workload("pointer", 2), "blob", "git lfs pull"),
        (workload("cut", 2), "blob", "damaged"),
        (workload("key", 2), "missing-key", "Did you mean offset?"),
        (workload("shape", 2), "shape", "[3, 8], but the workload wants [rows=2, width=8]"),
        (workload("dtype", 2), "dtype", "as float16, but the definition wants float32"),
        (workload("scalar", 2, x={"value": 1}), "shape", "wants a tensor"),
        (workload("huge", 10**12, x={}, offsets={}), "too-large", "64 GiB"),
        (workload("constraint", 2), "constraint", "is false (2 against 5)"),
    ]
    write_dataset(tmp_path, [line for line, _, _ in expected])
    good = tensors(2)
    for name, content in {
        "pointer": POINTER.format("0" * 64),
        "cut": (tmp_path / "blob/cut.safetensors").read_bytes()[:-1],
        "key": {"x": good["x"], "offset": good["offsets"]},
        "shape": good | {"x": tensors(3)["x"]},
        "dtype": good | {"x": good["x"].astype(np.float16)},
        "constraint": good | {"offsets": tensors(5)["offsets"]},
    }.items():
        write(tmp_path / f"blob/{name}.safetensors", content)
    swapped = definition(name="swapped", reference=REFERENCE.replace("offsets, scale)", "scale, offsets)"))
    files = {
        "definitions/twice.json": (definition(), "already taken"),
        "definitions/swapped.json": (swapped, 'argument 2 of `run` is "scale", but input 2 is "offsets"'),
        "definitions/short.json": (definition(name="short", reference="def run(x): 0"), "cannot be called"),
        "definitions/typo.json": (definition(name="typo", constraints=["row > 0"]), "Did you mean rows?"),
        "workloads/misnamed.json": ("{}", "must end in .jsonl"),
        "workloads/empty.jsonl": ("", "is empty"),
        "workloads/array.jsonl": ('[\n{"a": 1}\n]', "not JSONL"),
        "solutions/lost.json": (solution(definition="nothing"), 'no definition "nothing"'),
        "traces/bad.jsonl": ("[]", "should be an object"),
    }
    for path, (content, _) in files.items():
        write(tmp_path / path, content)

    status, report = harness_json("dataset", "check", tmp_path)
    text = harness("dataset", "check", tmp_path).stdout
    assert status == 1
    for line, (_, code, words) in enumerate(expected, 1):
        faults = [f for f in report["faults"] if f["path"].endswith("scale_w8.jsonl") and f["line"] == line]
        said = [f"{f['message']} {f['remedy']}" for f in faults if f["code"] == code]
        assert any(words in sentence for sentence in said) and words in text if code else not faults, line
    for path, (_, words) in files.items():
        assert any(
            words in f"{f['message']} {f['remedy']}" for f in report["faults"] if f["path"].endswith(path)
        )


def test_warnings_fail_only_when_strict_and_repeats_are_folded(tmp_path):
    write_dataset(tmp_path, constraints=["rows > 100"])
    result = harness("dataset", "check", tmp_path)
    assert result.exit_code == 0 and result.stdout.count("is false") == 1 and "Lines 2-3" in result.stdout
    result = harness("dataset", "check", tmp_path, "--strict", "--verbose")
    assert result.exit_code == 1 and result.stdout.count("is false") == 3


def test_list_diff_and_check_run_no_code_and_load_no_torch(tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"
    root = write_dataset(tmp_path / "d", reference=f"{code}\n{REFERENCE}", constraints=[code])
    script = f"""
import sys
from harness.frontends.cli.main import cli
for arguments in (["list"], ["check"], ["diff", "bundled"]):
    assert not cli(["dataset", *arguments, {str(root)!r}], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert not marker.exists()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    "true, false",
    [
        ("width % rows == 2", "width // rows == 3"),
        ("0 < rows <= 2 ** 2", "0 < rows < 3"),
        ("rows in (1, 3) and not width < 2", "rows not in [3] or -width > 0"),
        ("x.shape[-1] == width", "len(x) == max(rows, 4)"),
        ("offsets[-1].item() == rows", "offsets.max() < rows"),
        ("(offsets[1:] >= offsets[:-1]).all()", "(offsets[1:] - offsets[:-1] > 3).any()"),
        ("(offsets * 10 ** 6).sum() > offsets[-1] + 1", "offsets[-1] * 2 == rows"),
        ("scale > 0", "scale == (1 if rows else 0.5)"),
    ],
)
def test_constraints(convert, true, false):
    values = {name: convert(array) for name, array in tensors(3).items()} | {"scale": 0.5}
    [message] = broken_constraints(Definition(**definition(constraints=[true, false])), {"rows": 3}, values)
    assert f"`{false}`" in message


@pytest.mark.parametrize(
    "constraint",
    [
        "offsets[-1].item() == 0",
        "x == 0",
        "not x",
        "x != 0 and rows == 0",
        "x in (1, 2)",
        "1 << 10 ** 9 < 0",
        "'a' * 10 ** 12 == 0",
        "rows / 0 < 0",
        "9 ** 9 ** 9 ** 9 < 0",
        "(1,) * 10 ** 12 == 0",
        "rows.__class__ == 0",
        "rows + " * 900 + "1 < 0",
    ],
    ids=lambda constraint: constraint[:30],
)
def test_a_constraint_that_cannot_be_decided_is_passed_over(constraint):
    checked = Definition(**definition(constraints=[constraint, "x.shape[0] == 4"]))
    assert broken_constraints(checked, {"rows": 3}) == [
        "the constraint `x.shape[0] == 4` is false (3 against 4)"
    ]


@pytest.mark.parametrize(
    "constraint",
    ["x.fill(0)", "x.sum(out=x) == 1", "x.tolist() == 0", "(x + offsets).sum() < 0", "x[offsets].sum() < 0"],
)
def test_a_constraint_cannot_change_or_grow_a_tensor(constraint):
    values = {"x": np.ones((3, 1)), "offsets": np.array([0, 1])}
    checked = Definition(**definition(constraints=[constraint, f"not ({constraint})"]))
    assert broken_constraints(checked, {"rows": 3}, values) == [] and values["x"].all()
