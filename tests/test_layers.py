"""What each process loads, and when. Who may import whom is import-linter's to check."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
WITH_TORCH = {"referee", "candidate", "judge", "process", "gpu", "families", "serving"}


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
    packages = [path for path in (ROOT / "harness").iterdir() if path.name not in WITH_TORCH]
    files = [file for package in packages for file in package.rglob("*.py")] + [ROOT / "harness" / "bench.py"]
    files += (ROOT / "harness" / "families").rglob("spec.py")
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    program = f"import sys, {', '.join(modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False\n"


def test_help_loads_no_command():
    program = "import sys, harness.cli.main as m; m.cli(['-h'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "evaluate" in words and not {"pydantic", "rich", "harness.cli.evaluate"} & set(words)


@pytest.mark.parametrize("module", ["cli.evaluate", "backends.local", "referee.main", "candidate.main"])
def test_processes_start_before_anything_slow_is_loaded(module):
    program = f"import sys, harness.{module}; print({{'pydantic', 'rich', 'torch'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "set()\n"


def test_importing_the_package_loads_nothing_else():
    program = "import sys, harness; print([name for name in sys.modules if name.startswith('harness')])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "['harness']\n"
