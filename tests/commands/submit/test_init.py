import ast
import json
import subprocess
import sys

import pytest
import torch

from entry_samples import DECODE, harness, make_dataset, write
from harness.commands.init.starter import starter_files, write_new
from harness.dataset.load import open_dataset
from harness.solutions.pack import pack_config
from harness.solutions.rules import check_entry


def test_the_starter_shows_the_signature_and_shapes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert harness("init", DECODE, "--author", 'Team "É"').exit_code == 0
    solution = pack_config(tmp_path / DECODE / "config.toml").solution
    kernel = (tmp_path / DECODE / "solution/triton/kernel.py").read_text(encoding="utf-8")
    parameters = [argument.arg for argument in ast.parse(kernel).body[-1].args.args]
    assert parameters == list(open_dataset("bundled").definitions[DECODE].inputs)
    assert "[batch_size, num_v_heads, head_size, head_size] float32" in kernel and "head_size = 128" in kernel
    assert solution.author == 'Team "É"'


@pytest.mark.parametrize("obstacle", ["config.toml", "solution/triton/reference.py", "solution"])
def test_nothing_is_written_if_anything_is_in_the_way(tmp_path, obstacle):
    folder = write(tmp_path / "entry", {obstacle: "mine"})
    assert harness("init", DECODE, folder).exit_code == 2
    assert [path.read_text() for path in folder.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(("name", "said"), [("gated_delta_net", "is a track"), ("gdn_decode", DECODE)])
def test_a_wrong_name_leads_to_the_right_one(tmp_path, name, said):
    done = harness("init", name, tmp_path / "entry")
    assert (done.exit_code, said in done.stderr, (tmp_path / "entry").exists()) == (2, True, False)


def test_awkward_names_make_a_starter_that_the_official_builder_runs(tmp_path, monkeypatch):
    file = make_dataset(tmp_path / "data") / "definitions/scale/double.json"
    record = json.loads(file.read_text())
    record["inputs"] = dict.fromkeys(["lambda", "reference", "a-b", "a.b", "2\nx"], record["inputs"]["x"])
    record["description"] = '"""\rraise SystemExit\0\n{braces}'
    record["reference"] = "def run(a, b, c, d, e):\n    return a + 2 * e\n"
    file.write_text(json.dumps(record))
    assert harness("init", "double", tmp_path / "e", "--dataset", tmp_path / "data").exit_code == 0

    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "fib"))
    official = pytest.importorskip("flashinfer_bench.data")
    builders = pytest.importorskip("flashinfer_bench.compile.builders")
    packed = pack_config(tmp_path / "e/config.toml").solution.model_dump_json()
    run = builders.TritonBuilder().build(
        official.Definition(**record), official.Solution.model_validate_json(packed)
    )
    assert run(*torch.arange(5.0)) == 8


def test_every_real_definition_gets_a_starter_that_keeps_the_rules(real_records, tmp_path):
    definitions = open_dataset(str(real_records / "flashinfer-trace")).definitions
    assert len(definitions) > 40
    for name, definition in definitions.items():
        write_new(tmp_path / name, starter_files(definition, name="n", author="a", language="triton"))
        assert list(check_entry(pack_config(tmp_path / name / "config.toml"), definition)) == []


def test_a_blank_name_or_author_counts_as_not_given(tmp_path):
    harness("init", DECODE, tmp_path / "blank", "--name", " ", "--author", " ")
    harness("init", DECODE, tmp_path / "plain")
    assert (tmp_path / "blank/config.toml").read_text() == (tmp_path / "plain/config.toml").read_text()


def test_a_write_that_fails_leaves_nothing_and_the_next_try_works(tmp_path):
    command = f"ulimit -f 1; {sys.executable} -B -m harness init {DECODE} {tmp_path}/new/entry"
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    assert (done.returncode, "kernel.py: File too large" in done.stderr) == (2, True)
    assert not (tmp_path / "new").exists()
    assert harness("init", DECODE, tmp_path / "new/entry").exit_code == 0


def test_it_finishes_a_folder_that_a_kill_cut_short(tmp_path):
    harness("init", DECODE, tmp_path)
    assert harness("init", DECODE, tmp_path).exit_code == 2
    (tmp_path / "config.toml").unlink()
    assert harness("init", DECODE, tmp_path).exit_code == 0


@pytest.mark.parametrize("folder", ["./-e", "./bundled", "./name:e"])
def test_the_next_command_names_the_folder_that_was_written(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    assert harness("init", DECODE, folder).stdout.endswith(f"Next: harness evaluate {folder}\n")
