import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from entry_samples import DECODE, KERNEL, config, git, harness, make_dataset, make_entry, make_solution, write
from harness.dataset.load import open_dataset
from harness.files.text import one_line, shell_command
from harness.formats import read_solution
from harness.formats.flashinfer.config import About, BuildTable, Config, ConfigFile, config_text
from harness.schema.errors import InputError
from harness.solutions.resolve import resolve_entries


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data", names=("double", "twice"))


def resolve(data, *arguments, definitions=()):
    return resolve_entries([str(argument) for argument in arguments], open_dataset(str(data)), definitions)


def test_pack_lists_what_went_in_and_the_official_builder_runs_it(data, tmp_path, monkeypatch):
    sources = {
        "kernel.py": "\ufefffrom .lib.util import twice\r\n\r\ndef run(x):\r\n    return twice(x)\r\n",
        "lib/util.py": "def twice(x):\n    return x + x\n",
        "lib/__init__.py": "",
        "notes.md": "# notes",
        "._kernel.py": b"\0\5\xff",
    }
    entry, out = make_entry(tmp_path / "entry", sources), tmp_path / "new" / "solution.json"
    done = harness("pack", entry, "--out", out, "--dataset", data)
    assert (done.exit_code, done.stderr) == (0, "")
    for line in (
        "packed    lib/util.py",
        "left out  notes.md: not a source",
        "left out  lib/__init__.py: empty",
    ):
        assert line in done.stdout

    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "fib"))
    official = pytest.importorskip("flashinfer_bench.data")
    builders = pytest.importorskip("flashinfer_bench.compile.builders")
    solution = official.Solution.model_validate_json(out.read_text(encoding="utf-8"))
    definition = official.Definition.model_validate_json((data / "definitions/scale/double.json").read_text())
    assert solution.author == "Équipe 一"
    assert builders.PythonBuilder().build(definition, solution)(torch.ones(2, 8)).eq(2).all()


def test_a_starter_kit_repository_packs_unchanged(tmp_path):
    text = config(DECODE, language="cuda", entry_point="kernel", binding="torch", files=["kernel.cu"])
    files = {"solution/cuda/kernel.CU": 'm.def("kernel", &kernel);', "solution/triton/kernel.py": KERNEL}
    kit = write(tmp_path / "kit", {"config.toml": text, "scripts/pack_solution.py": "pass", **files})
    done = harness("pack", kit, "--out", tmp_path / "s.json")
    spec = json.loads((tmp_path / "s.json").read_text())["spec"]
    assert [spec[key] for key in ("entry_point", "binding", "destination_passing_style")] == [
        "kernel.CU::kernel",
        "torch",
        False,
    ]
    assert 'config.toml:7: entry_point "kernel" is taken to mean' in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"double"', '"fused_moe"', 'config.toml:3: "fused_moe" is a track, not a definition\n  Use moe_fp8'),
        ('"double"', '"doubel"', "Did you mean double?"),
        ('"python"', '"pyton"', "config.toml:6: build.language"),
        ('"python"', '"triton"', "Set source_dir to one of: python."),
        ('"python"', "python", "config.toml:6: not valid TOML"),
        ("kernel.py::run", "kernel", 'config.toml:7: entry_point "kernel" names no file'),
        ("kernel.py::run", "kernel.py:run", "is not FILE::FUNCTION"),
        ("kernel.py::run", "kernal.py::run", "Did you mean kernel.py?"),
        ("author", "auther", 'config.toml:1: "solution.author" is missing\n  Is "auther" meant'),
        ("[build]", '[build]\nsource_dir = "../.."', 'config.toml:6: source_dir "../.." leaves'),
        ("[build]", "[built]", '"build" is missing'),
    ],
)
def test_a_bad_config_names_its_line_and_remedy_and_writes_nothing(data, tmp_path, old, new, said):
    entry = write(make_entry(tmp_path / "entry"), {"config.toml": config().replace(old, new)})
    write(tmp_path, {"s.json": "before"})
    done = harness("pack", entry, "--out", tmp_path / "s.json", "--dataset", data)
    assert (done.exit_code, (tmp_path / "s.json").read_text()) == (2, "before")
    assert said in done.stderr


def test_a_misspelt_setting_is_pointed_out(data, tmp_path):
    entry = write(make_entry(tmp_path / "e"), {"config.toml": config().replace("_style", "")})
    said = harness("pack", entry, "--out", tmp_path / "s.json", "--dataset", data).stderr
    assert "Did you mean destination_passing_style?" in said and "run cannot be called as run(x, y)" in said


def test_pack_never_writes_over_the_entry(tmp_path):
    entry = make_entry(tmp_path / "entry")
    assert harness("pack", entry, "--out", entry / "solution/python/kernel.py").exit_code == 2
    assert (entry / "solution/python/kernel.py").read_text() == KERNEL


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(text=st.text(min_size=1))
def test_any_text_survives_a_config(tmp_path_factory, text):
    about = About(name=text, definition="d", author="\x7f", description=text, license=text)
    original = Config(solution=about, build=BuildTable(language="cuda", entry_point="k", dependencies=[text]))
    folder = write(tmp_path_factory.mktemp("config"), {"config.toml": config_text(original)})
    assert ConfigFile(folder / "config.toml").config == original


def test_every_form_of_solution_and_its_argument_name_the_same_thing_again(data, tmp_path):
    write(data, {"solutions/s.json": make_solution("listed").model_dump_json()})
    make_entry(tmp_path / "repo/a", name="a")
    make_entry(tmp_path / "repo/b", name="b", definition="twice")
    make_entry(tmp_path / "repo/too/deep", name="deep")
    write(
        tmp_path, {"tag/packed_solution.json": make_solution("packed").model_dump_json(), "bare.py": KERNEL}
    )
    arguments = [tmp_path / "repo", tmp_path / "repo/a/config.toml", tmp_path / "tag", "name:listed"]
    entries = resolve(data, *arguments)
    assert [entry.solution.name for entry in entries] == ["a", "b", "packed", "listed"]
    assert all(resolve(data, entry.argument)[0].solution == entry.solution for entry in entries)
    assert [entry.solution.name for entry in resolve(data, *arguments, definitions=["twice"])] == ["b"]
    assert len(resolve(data, tmp_path / "bare.py", definitions=["double", "twice"])) == 2
    for argument, said in [
        ("bare.py", "Add --definition"),
        ("repa", "Did you mean"),
        ("data", "no config.toml"),
    ]:
        with pytest.raises(InputError, match=said):
            resolve(data, tmp_path / argument)


def test_bundled_gives_the_entries_that_the_dataset_has_definitions_for(tmp_path):
    dataset = open_dataset(str(make_dataset(tmp_path, names=(DECODE,))))
    found = [
        entry.solution for entry in resolve_entries(["bundled", "bundled:flashinfer", "bundled:fla"], dataset)
    ]
    assert [solution.definition for solution in found] == [DECODE] * 3
    (portable,) = [entry.solution for entry in resolve_entries(["bundled:triton"], open_dataset("bundled"))]
    assert portable.spec.entry_point == "prefill_entry.py::run_triton"
    with pytest.raises(InputError, match="bundled:fla, bundled:flashinfer, bundled:triton"):
        resolve_entries(["bundled:flash"], dataset)


@pytest.mark.parametrize(
    ("source", "takes_destinations"),
    [
        ("def run(x): return x", False),
        ("def run(x, y): return y.copy_(x)", True),
        ("def run(x, y, stream=None): y.copy_(x)", True),
        ("def run(x, block=64): return x", False),
        ("def run(*tensors):\n def helper(): return 1\n tensors[1].zero_()\n return None", True),
        ("raise SystemExit\ndef run(x, *, fast=True): pass", False),
        ("def run(x:", False),
    ],
)
def test_a_scripts_calling_style_is_read_from_its_source(data, tmp_path, source, takes_destinations):
    (entry,) = resolve(data, write(tmp_path, {"k.py": source}) / "k.py", definitions=["double"])
    assert entry.solution.spec.destination_passing_style is takes_destinations


def test_a_script_brings_its_relative_imports_and_nothing_else(data, tmp_path):
    write(
        tmp_path,
        {
            "k.py": "from . import a\nimport c",
            "a.py": "from .b import x",
            "b.py": "import triton",
            "c.py": "1",
        },
    )
    (entry,) = resolve(data, tmp_path / "k.py", definitions=["double"])
    assert ([s.path for s in entry.solution.sources], entry.solution.spec.language) == (
        ["a.py", "b.py", "k.py"],
        "triton",
    )


def test_sources_win_over_a_stale_packed_file_with_a_warning(data, tmp_path):
    entry = make_entry(tmp_path / "entry")
    harness("pack", entry, "--out", entry / "packed_solution.json")
    assert resolve(data, entry)[0].warnings == ()
    write(entry, {"solution/python/kernel.py": KERNEL + "# edited\n"})
    (found,) = resolve(data, entry)
    assert found.solution != read_solution(entry / "packed_solution.json") and "stale" in str(
        found.warnings[0]
    )


def test_provenance_gives_the_commit_and_the_licence(data, tmp_path):
    entry = make_entry(
        tmp_path / "entry", {"kernel.py": f"# SPDX-License-Identifier: MIT OR Apache-2.0\n{KERNEL}"}
    )
    assert (resolve(data, entry)[0].commit, resolve(data, entry)[0].licence) == (None, "MIT OR Apache-2.0")
    git(entry, "init")
    git(entry, "add", ".")
    git(entry, "commit", "-m", "first")
    write(entry, {"unrelated.txt": "x"})
    assert resolve(data, entry)[0].commit == git(entry, "rev-parse", "HEAD")
    write(entry, {"solution/python/new.py": "x = 1"})
    assert resolve(data, entry)[0].commit == git(entry, "rev-parse", "HEAD") + "-dirty"


def test_init_pack_and_leaderboard_do_not_import_torch(tmp_path):
    script = f"""
import sys
from harness.frontends.cli.main import cli
for arguments in (["init", "{DECODE}"], ["pack"], ["leaderboard", "--html", "page.html"]):
    assert not cli(arguments, standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "solution.json").exists() and (tmp_path / "page.html").exists()


@pytest.mark.parametrize(
    "name", ["-k.py", "name:k.py", "bundled:k.py", "~/k.py", "a\tb'\n.py", "k\udcff/k.py"]
)
def test_a_shell_and_the_harness_read_an_entrys_argument_back_as_that_file(data, tmp_path, monkeypatch, name):
    monkeypatch.chdir(write(tmp_path, {name: KERNEL}))
    (entry,) = resolve(data, f"./{name}", definitions=["double"])
    line = shell_command(["printf", "%s", entry.argument])
    argument = os.fsdecode(subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout)
    assert line == one_line(line) and not argument.startswith("-")
    assert resolve(data, argument, definitions=["double"])[0].files == entry.files


@pytest.mark.parametrize(
    ("coding", "word"), [("latin-1", "é"), ("cp1252", "€"), ("gbk", "核"), ("utf-8", "é")]
)
def test_python_is_read_by_its_coding_line_and_means_the_same_as_utf8(data, tmp_path, coding, word):
    write(tmp_path, {"k.py": f"# vim: set fileencoding={coding} :\r\nWORD = '{word}'\r\n".encode(coding)})
    (entry,) = resolve(data, tmp_path / "k.py", definitions=["double"])
    exec(entry.solution.contents["k.py"].encode(), names := {})
    assert names["WORD"] == word


@pytest.mark.parametrize("head", [b"# coding: ascii", b"# no coding line"])
def test_a_byte_that_python_would_refuse_is_placed(data, tmp_path, head):
    write(tmp_path, {"k.py": head + b"\n\n# \xe9\n"})
    with pytest.raises(InputError, match=r"k\.py:3: .*\n.*as UTF-8"):
        resolve(data, tmp_path / "k.py", definitions=["double"])
