import os
import subprocess
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from dataset_samples import (
    definition,
    harness,
    harness_json,
    solution,
    tensors,
    trace,
    workload,
    write,
    write_dataset,
)
from harness.dataset import tensor_files
from harness.dataset.load import open_dataset
from harness.schema.definition import DTYPE_BYTES
from harness.schema.errors import InputError


def digests(root):
    dataset = open_dataset(str(root))
    assert not dataset.problems
    return [dataset.workload_digest(*pair) for pair in dataset.select()]


def test_the_default_is_the_variable_and_then_bundled(tmp_path, monkeypatch):
    assert open_dataset().spec == "bundled" and open_dataset().select()
    monkeypatch.setenv("FIB_DATASET_PATH", str(write_dataset(tmp_path / "d")))
    assert list(open_dataset().definitions) == ["scale_w8"]
    monkeypatch.setenv("FIB_DATASET_PATH", str(tmp_path / "gone"))
    with pytest.raises(InputError, match=r"named by \$FIB_DATASET_PATH"):
        open_dataset()


@pytest.mark.parametrize(
    "spec, remedy",
    [
        ("contset", "Did you mean contest?"),
        ("contest/workloads/scale", "Did you mean contest?"),
        (".", "Did you mean contest?"),
        ("bundeld", "Did you mean bundled?"),
        ("flashinfer-ai/mlsys26-contest", "write hf:flashinfer-ai/mlsys26-contest"),
        ("hf:contest", "hf:OWNER/NAME"),
    ],
)
def test_a_mistyped_dataset_suggests_the_nearest(tmp_path, monkeypatch, spec, remedy):
    write_dataset(tmp_path / "contest")
    monkeypatch.chdir(tmp_path)
    result = harness("dataset", "list", spec)
    assert result.exit_code == 2 and remedy in result.stderr


def test_selection(tmp_path):
    dataset = open_dataset(str(write_dataset(tmp_path, [workload("c4349ccd-2d92", 2), workload("bbb", 3)])))
    assert [w.uuid for _, w in dataset.select(["scale_w8"], ["C4349CCD2d"])] == ["c4349ccd-2d92"]
    for arguments, remedy in (((["scale_w9"], []), "scale_w8"), (([], ["c4349cdc"]), "c4349ccd")):
        with pytest.raises(InputError, match=f"Did you mean {remedy}"):
            dataset.select(*arguments)
    with pytest.raises(InputError):
        dataset.select([], [""])


def test_a_dataset_saved_on_windows_is_the_same_dataset(tmp_path):
    clean = write_dataset(tmp_path / "clean", [workload("aaa", 2)])
    other = write_dataset(
        tmp_path / "mes données", [" ", workload("aaa", 2, ".\\blob\\été 1.safetensors"), ""]
    )
    (other / "blob/aaa.safetensors").rename(other / unicodedata.normalize("NFD", "blob/été 1.safetensors"))
    for path, encoding in zip(sorted(other.glob("*/*/*.json*")), ("utf-8-sig", "utf-16"), strict=True):
        path.write_bytes(path.read_text().rstrip().replace("\n", "\r\n").encode(encoding))
    write(other / "definitions/scale/._scale_w8.json", b"\0\5\x16\7")
    assert digests(other) == digests(clean)
    assert open_dataset(str(other)).definitions == open_dataset(str(clean)).definitions


def test_a_bad_line_is_reported_and_the_rest_is_listed(tmp_path):
    write_dataset(tmp_path, [workload("aaa", 2), "{oops", workload("bbb", 30)])
    result = harness("dataset", "list", tmp_path, "--definition", "scale_w8")
    assert result.exit_code == 3 and "scale_w8.jsonl:2: not valid JSON" in result.stderr
    assert all(words in result.stdout for words in ("aaa", "bbb", "rows 2..30", "x: float32[rows, 8]"))
    status, listing = harness_json("dataset", "list", "--dataset", tmp_path)
    assert (status, listing["problems"][0]["line"]) == (3, 2)
    assert listing["definitions"][0]["sizes"] == {"rows": [2, 30]}


def test_names_cannot_write_to_the_terminal(tmp_path):
    write_dataset(tmp_path, [], name="a\x1b[2J\nb")
    assert "a\\x1b[2J\\nb" in harness("dataset", "list", tmp_path).stdout


def test_a_loop_of_folders_is_read_once(tmp_path):
    write_dataset(tmp_path)
    (tmp_path / "definitions/scale/again").symlink_to(tmp_path / "definitions")
    assert len(digests(tmp_path)) == 3


def test_baseline_traces_and_revision(tmp_path):
    write_dataset(tmp_path)
    write(tmp_path / "solutions/a/one.json", solution("elsewhere", author="flashinfer"))
    write(tmp_path / "solutions/baseline/a.json", solution("by-another"))
    write(tmp_path / "traces/us/t.jsonl", [trace(), workload("aaa", 2)])
    dataset = open_dataset(str(tmp_path))
    assert dataset.baseline("scale_w8") is None and dataset.revision is None
    assert [found.solution for found in dataset.traces()] == ["mine"]
    assert [problem.line for problem in dataset.problems] == [2]

    write(tmp_path / "solutions/baseline/scale/scale_w8/b.json", solution("it", author="flashinfer-team"))
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "start"]):
        subprocess.run([*git, *command], check=True)
    dataset = open_dataset(str(tmp_path))
    assert dataset.baseline("scale_w8").name == "it"
    assert dataset.revision == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_workload_digest_follows_content_alone(tmp_path):
    lines = [
        workload("aaa", 2),
        workload("copy", 2),
        workload("edited", 2),
        workload("scaled", 2, scale={"value": 0.25}),
        workload("drawn", 2, x={"type": "random"}),
        workload("longer", 3),
    ]
    write_dataset(tmp_path, lines)
    write(tmp_path / "blob/copy.safetensors", tensors(2) | {"a_stranger": tensors(5)["x"]})
    write(tmp_path / "blob/edited.safetensors", tensors(2, seed=1))
    first, copy, *others = digests(tmp_path)
    assert first == copy and len({first, *others}) == 5


def test_digests_are_remembered_until_the_file_changes(tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "d", [workload("aaa", 2)])
    hashed, real = [], tensor_files._hash
    monkeypatch.setattr(tensor_files, "_hash", lambda tensor: hashed.append(tensor) or real(tensor))
    monkeypatch.setattr(tensor_files, "SETTLED_NS", 10**12)
    first = digests(root)
    assert digests(root) == first and len(hashed) == 4  # too young to trust

    monkeypatch.setattr(tensor_files, "SETTLED_NS", -(10**9))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(digests, [root] * 4)) == [first] * 4
    hashed.clear()
    assert digests(root) == first and not hashed

    blob = root / "blob/aaa.safetensors"
    before = blob.stat()
    while blob.stat().st_ctime_ns == before.st_ctime_ns:
        blob.write_bytes(write(tmp_path / "other.safetensors", tensors(2, seed=1)).read_bytes())
        os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests(root) != first


def test_an_unwritable_cache_is_no_obstacle(tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "d")
    expected = digests(root)
    monkeypatch.setattr(tensor_files, "SETTLED_NS", -(10**9))
    monkeypatch.setenv("HARNESS_HOME", str(write(tmp_path / "a file", "")))
    assert digests(root) == expected


@pytest.mark.parametrize("dtype", DTYPE_BYTES)
def test_every_dtype_that_torch_saves_is_recognised(tmp_path, dtype):
    inputs = definition()["inputs"] | {"x": {"shape": ["rows", "width"], "dtype": dtype}}
    write_dataset(tmp_path, [workload("aaa", 2, offsets={})], inputs=inputs)
    kind = getattr(torch, "float4_e2m1fn_x2" if dtype == "float4_e2m1" else dtype)
    x = torch.zeros(2, 8 * DTYPE_BYTES[dtype], dtype=torch.uint8).view(kind)
    save_file({"x": x}, tmp_path / "blob/aaa.safetensors")
    dataset = open_dataset(str(tmp_path))
    assert dataset.blobs(*dataset.select()[0]) == {
        "./blob/aaa.safetensors": f"{tmp_path}/blob/aaa.safetensors"
    }


def test_an_unusable_workload_names_its_line(tmp_path):
    dataset = open_dataset(str(write_dataset(tmp_path, [workload("aaa", 2), workload("big", 2**40)])))
    with pytest.raises(InputError, match=r"scale_w8.jsonl:2: .*over the limit of 64 GiB"):
        dataset.blobs(*dataset.select()[1])


def test_real_datasets_load(real_records, real_data):
    for name, count in (("contest-march", 324), ("flashinfer-trace", 663)):
        dataset = open_dataset(str(real_records / name))
        assert len(dataset.select()) == count and not dataset.problems
    assert harness("dataset", "check", real_data / "contest-march").exit_code == 0
