import inspect
import sys
from pathlib import Path

import pytest
import torch

from builders_samples import SCALE, make_solution
from harness.files import home
from harness.languages import build, missing_package
from harness.schema.failure import BuildError, MissingTool

RUN = "def run(x, factor, out):\n    out.copy_(x * factor)\n"
TWO_OUTPUTS = SCALE.model_copy(update={"outputs": dict.fromkeys(["out", "state"], SCALE.outputs["out"])})


def built(sources, definition=SCALE, **spec):
    sources = {"main.py": sources} if isinstance(sources, str) else sources
    return build(make_solution(sources, **spec), definition, "cpu")


def test_a_solution_is_a_package_with_subfolders():
    sources = {
        "src/main.py": "from ..lib.ops import times\ndef run(x, factor):\n    return times(x, factor)\n",
        "lib/ops.py": "# λ\ndef times(x, factor):\n    return x * factor\n",
    }
    assert built(sources, destination_passing_style=False)(3, 4) == 12


@pytest.mark.parametrize("entry", ["kernel.v2.py", "v1.2/main.py", "v1.2/src/kernel.v2.py"])
def test_a_dot_in_a_name_parts_nothing(entry):
    beside = str(Path(entry).with_name("ops.py"))
    assert built({entry: "from .ops import N\ndef run(*_):\n    return N\n", beside: "N = 7"})() == 7


@pytest.mark.parametrize(
    "parameters", ["x, factor, out, stream=None", "*args", "x, *rest, debug=False, **more"]
)
def test_any_signature_that_binds_is_accepted(parameters):
    assert built(f"def run({parameters}):\n    return 7\n")(1, 2, 3) == 7


@pytest.mark.parametrize(
    ("parameters", "destination_passing", "words"),
    [
        (
            "x, factor",
            True,
            "Expected: run(x, factor, out)\nIf it returns its outputs, set destination_passing",
        ),
        ("x, factor, out", False, "destination_passing_style = true"),
        ("x, factor, out, *, block", True, "'block'"),
    ],
)
def test_a_wrong_signature_is_shown_beside_the_right_one(parameters, destination_passing, words):
    with pytest.raises(BuildError) as caught:
        built(f"def run({parameters}): ...\n", destination_passing_style=destination_passing)
    assert words in str(caught.value)


@pytest.mark.parametrize("definition", [SCALE, TWO_OUTPUTS], ids=["one", "two"])
@pytest.mark.parametrize(
    "annotation",
    [
        "None",
        "int",
        "tuple",
        "Tuple",
        "tuple[int]",
        "Tuple[int, int]",
        "tuple[int, ...]",
        "'tuple[int, int]'",
    ],
)
def test_return_annotations_are_judged_as_the_official_builder_does(
    annotation, definition, monkeypatch, tmp_path
):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path))
    official = pytest.importorskip("flashinfer_bench")
    from flashinfer_bench.compile import builder, builders

    source = f"from typing import Tuple\ndef run(x, factor) -> {annotation}: ...\n"
    solution = make_solution({"main.py": source}, destination_passing_style=False)
    try:
        builders.PythonBuilder().build(
            official.Definition.model_validate_json(definition.model_dump_json(exclude_none=False)),
            official.Solution.model_validate_json(solution.model_dump_json()),
        ).cleanup()
    except builder.BuildError:
        with pytest.raises(BuildError, match="return annotation"):
            build(solution, definition, "cpu")
    else:
        assert callable(build(solution, definition, "cpu"))


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        ({"main.py": "import helper\n" + RUN, "helper.py": "#"}, "write `from . import helper`"),
        ({"main.py": "from lib.a import b\n" + RUN, "lib/a.py": "b = 1"}, "write `from . import lib`"),
        ({"main.py": "from .absent import b\n" + RUN}, "No module named '.absent'"),
        ({"main.py": "import torch.absent\n" + RUN}, "No module named 'torch.absent'"),
        ({"main.py": "from . import a\n", "a.py": "\n1 / 0\n"}, 'File "a.py", line 2'),
        ({"main.py": "\ndef run(:\n"}, 'File "main.py", line 2'),
        ({"main.py": "raise SystemExit(0)\n"}, "SystemExit"),
        ({"main.py": RUN.replace("run", "runs")}, "no function `run`. Did you mean runs?"),
        ({"main.py": "run = 3\n"}, "no function `run`"),
        ({"main.cu": "//"}, "must end in .py"),
    ],
)
def test_the_solutions_own_faults(sources, words):
    with pytest.raises(BuildError) as caught:
        built(sources)
    assert words in str(caught.value)
    assert "importlib" not in str(caught.value) and str(home.cache_folder()) not in str(caught.value)


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("tilelang", "pip install tilelang"),
        ("cutlass", "pip install nvidia-cutlass-dsl"),
        ("tourch", "spelling"),
    ],
)
def test_a_missing_package_is_the_machines_fault(package, words, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "-packages" not in entry])
    monkeypatch.delitem(sys.modules, package, raising=False)
    with pytest.raises(MissingTool, match=words):
        built(f"import {package}.language\n{RUN}")


def test_a_broken_installation_is_the_machines_fault(tmp_path):
    (tmp_path / "half_installed.py").write_text("from os import absent")
    sys.path.append(str(tmp_path))
    with pytest.raises(MissingTool, match=r"half_installed\.py is installed but cannot be imported"):
        built(f"import half_installed\n{RUN}")
    with pytest.raises(BuildError):
        built(f"from os import absent\n{RUN}")


def test_an_import_inside_the_call_is_told_apart_too():
    solution = make_solution({"main.py": "def run(name, *_):\n    __import__(name)\n", "helper.py": "#"})
    function = build(solution, SCALE, "cpu")
    for name, is_missing in [("not_installed_anywhere", True), ("helper", False), ("torch.absent", False)]:
        with pytest.raises(ImportError) as caught:
            function(name)
        assert bool(missing_package(caught.value, solution)) == is_missing


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_the_gpu_on_import_is_no_fault_on_a_cpu():
    with pytest.raises(MissingTool, match="needs a GPU"):
        built("import torch\nFREE, _ = torch.cuda.mem_get_info()\n" + RUN)


def test_sources_keep_their_path_and_are_restored_when_damaged():
    function = built(RUN)
    path = Path(inspect.getfile(function))
    assert path.is_relative_to(home.cache_folder() / "builds")
    written = path.stat().st_mtime_ns
    built(RUN, name="renamed")
    assert path.stat().st_mtime_ns == written
    path.write_text("damaged")
    built(RUN)
    assert path.read_text() == RUN


def test_an_unwritable_cache_costs_nothing_but_speed(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HARNESS_HOME", str(tmp_path / "file"))
    out = torch.zeros(2)
    built(RUN)(torch.ones(2), 3, out)
    assert out.tolist() == [3, 3]
