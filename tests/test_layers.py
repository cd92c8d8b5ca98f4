"""What each process loads, and when. Who may import whom is import-linter's to check."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# These run in the referee or a candidate, or in the user's own process beside a model.
WITH_TORCH = (
    "engine/referee/",
    "engine/candidate/",
    "engine/process/",
    "engine/gpu/",
    "judge/",
    "languages/",
    "serving/",
)


def imports(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_the_kernels_import_one_another_relatively():
    assert [
        x for x in imports("solution/harness_kernels") if x[1].startswith(("harness", "gdn_kernels"))
    ] == []


def test_the_coordinator_never_imports_torch():
    files = [
        file
        for file in (ROOT / "harness").rglob("*.py")
        if not str(file.relative_to(ROOT / "harness")).startswith((*WITH_TORCH, "families/", "__main__"))
        and file.stem not in ("tensors", "tasks")
    ]
    files += (ROOT / "harness" / "families").rglob("spec.py")
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    program = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False\n"


def loaded_by(program):
    said = subprocess.check_output(
        [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"], cwd=ROOT
    )
    return set(said.decode().split())


def test_help_loads_no_command():
    words = loaded_by("from harness.frontends.cli.main import cli; cli(['-h'], standalone_mode=False)")
    assert "evaluate" in words and not {"pydantic", "rich", "torch", "harness.commands.evaluate"} & words


@pytest.mark.parametrize(
    "program",
    [
        "from harness.frontends.cli.main import cli; cli(['evaluate', '-h'], standalone_mode=False)",
        "import harness.commands as c; [c.load(name) for name in ('debug', 'tune', 'sanitize', 'profile')]",
        "from harness.schema.device import CPU; assert CPU.interprets and CPU.timer",
        "import harness.engine.backends.local",
        "import harness.engine.referee.main",
        "import harness.engine.candidate.main",
    ],
)
def test_processes_start_before_anything_slow_is_loaded(program):
    assert not {"pydantic", "rich", "torch"} & loaded_by(program)


def test_a_type_name_has_one_meaning():
    named = Counter(
        name
        for file in (ROOT / "harness").rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef)
        or (isinstance(node, ast.Assign) and "TypeVar" not in ast.unparse(node))
        for name in [node.name if isinstance(node, ast.ClassDef) else ast.unparse(node.targets[0])]
        if name[0].isupper() and not name.isupper()
    )
    assert [name for name, count in named.items() if count > 1] == []


def test_only_tritons_folder_names_tritons_modules():
    """import-linter sees imports, but not a module that a string names."""
    named = [
        (file.name, node.value)
        for file in (ROOT / "harness").rglob("*.py")
        if not file.is_relative_to(ROOT / "harness" / "languages" / "triton")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and re.match(r"triton\.(?!language\.)\w", str(node.value))
    ]
    assert named == []


def test_importing_the_package_loads_nothing_else():
    program = "import sys, harness; print([name for name in sys.modules if name.startswith('harness')])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "['harness']\n"
