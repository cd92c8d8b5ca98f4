import json

import pytest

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


@pytest.fixture
def old(tmp_path):
    return write_dataset(tmp_path / "old")


@pytest.fixture(params=["folder", "lock"])
def before(request, old, tmp_path):
    """The old revision, in each form that it can be kept in."""
    if request.param == "folder":
        return old
    assert harness("dataset", "lock", old, "--no-run", "--out", tmp_path / "old.lock").exit_code == 0
    return tmp_path / "old.lock"


def compared(old, new):
    status, report = harness_json("dataset", "diff", old, new, "--exit-code")
    return status, report["definitions"][0]


def test_cosmetic_changes_affect_nothing(before, tmp_path):
    lines = [workload("zzz", 40), workload("bbb", 3), workload("aaa", 2)]
    reference = REFERENCE.replace("shifted", "moved")
    new = write_dataset(tmp_path / "new", lines, description="New.", tags=["a"], reference=reference)
    status, part = compared(before, new)
    assert (status, part["status"]) == (0, "cosmetic")
    assert {change["kind"] for change in part["changes"]} >= {"comments", "descriptions", "tags", "uuids"}
    assert [(w["status"], w["old"], w["new"]) for w in part["workloads"]] == [("renamed", "ccc", "zzz")]


@pytest.mark.parametrize(
    "changes, words",
    [
        (
            {"reference": REFERENCE.replace("+ 1", "- 1")},
            "- return x * scale + 1\n      + return x * scale - 1",
        ),
        ({"axes": definition()["axes"] | {"width": {"value": 16}}}, "axis width: 8 -> 16"),
        ({"inputs": dict(reversed(definition()["inputs"].items()))}, "inputs reordered"),
        ({"outputs": {"y": {"shape": ["rows"], "dtype": "int8"}}}, "y: float32[rows, width] -> int8[rows]"),
        ({"name": "other"}, "scale_w8: removed, with 3 workloads"),
    ],
)
def test_definition_changes(before, tmp_path, changes, words):
    result = harness("dataset", "diff", before, write_dataset(tmp_path / "new", **changes), "--exit-code")
    assert result.exit_code == 1 and words in result.stdout and "3 workloads affected" in result.stdout


def test_workload_changes(before, tmp_path):
    lines = [
        workload("aaa", 2),
        workload("bbb", 3, x={}, scale={"value": 1}),
        workload("ddd", 40),
        workload("eee", 7),
    ]
    new = write_dataset(tmp_path / "new", lines)
    one_bit = bytearray((new / "blob/aaa.safetensors").read_bytes())
    one_bit[-12] ^= 1
    write(new / "blob/aaa.safetensors", bytes(one_bit))
    write(new / "blob/ddd.safetensors", tensors(40, seed=1))
    status, part = compared(before, new)
    assert status == 1 and harness("dataset", "diff", before, new).exit_code == 0
    assert [(w["status"], w["old"], w["new"], sorted(w["changes"])) for w in part["workloads"]] == [
        ("changed", "aaa", "aaa", ["x: other tensor contents"]),
        ("changed", "bbb", "bbb", ["scale: 0.5 -> 1", "x: safetensors -> random"]),
        ("replaced", "ccc", "ddd", ["x: other tensor contents"]),
        ("added", None, "eee", []),
    ]


def test_content_beats_uuid(tmp_path):
    roots = [write_dataset(tmp_path / side, [workload("aaa", 2), workload("bbb", 2)]) for side in "ab"]
    for root, name in zip(roots, ("aaa", "bbb"), strict=True):
        write(root / f"blob/{name}.safetensors", tensors(2, seed=1))
    status, part = compared(*roots)
    assert status == 0 and {(w["old"], w["new"]) for w in part["workloads"]} == {
        ("aaa", "bbb"),
        ("bbb", "aaa"),
    }


def test_tensors_that_cannot_be_read_are_not_called_equal(old, tmp_path):
    new = write_dataset(tmp_path / "new")
    (new / "blob/aaa.safetensors").unlink()
    assert compared(old, new)[1]["workloads"][0]["changes"][0] == "x: cannot be read in NEW"
    (old / "blob/aaa.safetensors").unlink()
    result = harness("dataset", "diff", old, new)
    assert result.exit_code == 3 and "Not compared: the tensors of 1 workload" in result.stdout


def test_lfs_pointers_are_compared_by_their_digests(old, tmp_path):
    new = write_dataset(tmp_path / "new")
    for root in (old, new):
        write(root / "blob/aaa.safetensors", POINTER.format("a" * 64))
    assert compared(old, new)[0] == 0
    write(new / "blob/aaa.safetensors", POINTER.format("b" * 64))
    assert compared(old, new)[0] == 1


def test_a_changed_baseline_is_named(old, tmp_path):
    new = write_dataset(tmp_path / "new")
    write(old / "solutions/baseline/a.json", solution("base"))
    write(new / "solutions/baseline/a.json", solution("base", body="return x"))
    assert "Solutions: base changed" in harness("dataset", "diff", old, new).stdout


def test_the_summary_fits_a_screen(old, tmp_path):
    new = write_dataset(tmp_path / "new")
    for index in range(60):
        write(old / f"definitions/{index}.json", definition(name=f"d{index}"))
        write(new / f"definitions/{index}.json", definition(name=f"d{index}", op_type="other"))
    assert len(harness("dataset", "diff", old, new).stdout.splitlines()) <= 24
    assert harness("dataset", "diff", old, new, "-v").stdout.count("op_type: scale -> other") == 60


def test_a_lock_of_one_definition_ignores_the_others(old, tmp_path):
    write(old / "definitions/other.json", definition(name="other"))
    lock = tmp_path / "a.lock"
    harness("dataset", "lock", old, "--no-run", "--definition", "scale_w8", "--out", lock)
    status, report = harness_json("dataset", "diff", lock, old, "--exit-code")
    assert status == 0 and [part["name"] for part in report["definitions"]] == ["scale_w8"]


def test_locks_refuse_what_they_cannot_vouch_for(old, tmp_path):
    lock = tmp_path / "a.lock"
    harness("dataset", "lock", old, "--no-run", "--out", lock)
    text = lock.read_text()
    (old / "blob/aaa.safetensors").unlink()
    result = harness("dataset", "lock", old, "--no-run", "--out", lock)
    assert result.exit_code == 2 and "does not exist" in result.stderr and lock.read_text() == text

    write(lock, text.replace('"version":1', '"version":2'))
    assert "Upgrade kernel-harness" in harness("dataset", "diff", lock, old).stderr
    other = write(tmp_path / "uv.lock", "version = 1\n")
    result = harness("dataset", "lock", "bundled", "--no-run", "--out", other)
    assert result.exit_code == 2 and other.read_text() == "version = 1\n"


def test_february_to_march(real_records):
    result = harness("dataset", "diff", real_records / "contest-february", real_records / "contest-march")
    decode = result.stdout.split("gdn_decode")[1].split("gdn_prefill")[0]
    assert "from 20 to 54 workloads" in decode and "q, k, v and state became safetensors" in decode
    unchanged = result.stdout.split("Unchanged:")[1]
    assert "the moe track" in unchanged and "the dsa_paged track" in unchanged
    assert len(result.stdout.splitlines()) <= 24


@pytest.mark.parametrize("has_order", [True, False])
def test_a_lock_with_its_keys_sorted_is_the_same_lock(tmp_path, has_order):
    lock, command = tmp_path / "a.lock", ["dataset", "lock", "bundled", "--no-run", "--out"]
    harness(*command, lock)
    record = json.loads(lock.read_text())
    for fields in [] if has_order else record["definitions"]:
        del fields["order"]
    lock.write_text(json.dumps(record, sort_keys=True, indent=4))
    done = harness("dataset", "diff", lock, "bundled", "--exit-code")
    assert (done.exit_code, "has sorted keys" in done.stderr) == (0, not has_order)
    if has_order:
        record["definitions"][0]["order"].reverse()
        lock.write_text(json.dumps(record, sort_keys=True))
        assert "inputs reordered" in harness("dataset", "diff", lock, "bundled").stdout
    assert harness(*command, lock).exit_code == 0
