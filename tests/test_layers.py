"""The rules of docs/architecture.md about who imports whom."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
WITHOUT_TORCH = [
    "formats",
    "contest",
    "dataset",
    "backends",
    "evaluation",
    "store",
    "leaderboard",
    "render",
    "submission",
    "cli",
]


def imports(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


def test_formats_imports_nothing_else_of_ours():
    assert [x for x in imports("harness/formats") if re.match(r"harness\b(?!\.formats)", x[1])] == []


def test_nothing_imports_the_commands():
    users = {
        file.parent.name
        for file, name in imports("harness")
        if name.startswith("harness.cli") and file.stem != "__main__"
    }
    assert users == {"cli"}


def test_the_kernels_stand_alone():
    assert [
        x for x in imports("solution/harness_kernels") if x[1].startswith(("harness", "gdn_kernels"))
    ] == []


def test_the_coordinator_never_imports_torch():
    files = [file for package in WITHOUT_TORCH for file in (ROOT / "harness" / package).rglob("*.py")]
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    program = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False\n"


def test_help_loads_no_command():
    program = "import sys, harness.cli.main as m; m.cli(['-h'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "evaluate" in words and not {"pydantic", "rich", "harness.cli.evaluate"} & set(words)


@pytest.mark.parametrize("module", ["cli.evaluate", "referee.main", "candidate.main"])
def test_processes_start_before_anything_slow_is_loaded(module):
    program = f"import sys, harness.{module}; print({{'pydantic', 'rich', 'torch'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "set()\n"
