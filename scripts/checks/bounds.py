"""Run the tests with every dependency at the lowest version that pyproject.toml allows.

    python -m scripts.checks.bounds [--torch REQUIREMENT] [--venv FOLDER] [-- PYTEST ARGUMENTS]

PyPI's torch for Linux is a CUDA build of several GB. Where that is not wanted, --torch names a CPU build that
pip can find, such as torch==2.13.0. It then stands in for torch's bound, which stays unchecked, and the last
line says so.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# What the tests need besides. cuda-bindings 12 loads the NVRTC that a cu12 torch brings.
TOOLS = ["pytest", "pytest-timeout", "hypothesis", "markdown-it-py", "nvidia-cuda-nvrtc-cu12"]
# These go in afterwards, since they need later versions of others: each with those, and what then runs.
LATER = {
    "mcp": ([], ["-m", "pytest", "-q", "tests/agent"]),
    "nvidia-cuda-nvrtc": (
        ["cuda-bindings==13.0.*"],
        ["-m", "pytest", "-q", "tests/kernels/test_prefill_builds.py"],
    ),
    "import-linter": (
        [],
        ["-c", "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"],
    ),
}


def lowest() -> dict[str, str]:
    """By name, each bounded requirement pinned to its bound, and what users' extras leave unbounded."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    tools = [requirement for requirement in extras.pop("dev") if ">=" in requirement]
    wanted = [*project["dependencies"], *tools, *(item for extra in extras.values() for item in extra)]
    return {re.split(r"[^\w.-]", item)[0]: item.replace(">=", "==", 1) for item in wanted}


def check(folder: Path, torch: str | None, arguments: list[str]) -> int:
    venv.create(folder, symlinks=True, with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])

    def run(*words: str, check: bool = False) -> int:
        return subprocess.run(
            [folder / "bin/python", *words], cwd=ROOT, env=environment, check=check
        ).returncode

    def install(*requirements: str) -> None:
        run("-m", "pip", "install", "--quiet", "--no-compile", *requirements, check=True)

    pins = lowest() | ({"torch": torch} if torch else {})
    install(*(pin for name, pin in pins.items() if name not in LATER), *TOOLS)
    install("--no-deps", "--editable", ".")
    failed = ["the tests"] if run("-m", "pytest", "-q", *arguments) else []
    for name, (companions, words) in LATER.items():
        install(pins[name], *companions)
        failed += [name] if run(*words) else []
    print(f"Ran with {', '.join(pin.partition(';')[0] for pin in pins.values())}.")
    print(f"Failed: {', '.join(failed)}." if failed else "All passed.")
    if torch:
        print(f"Not checked: {lowest()['torch']}, for which {torch} stood in.")
    return bool(failed)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--torch", metavar="REQUIREMENT")
    parser.add_argument("--venv", metavar="FOLDER", type=Path, help="Keep the environment here.")
    parser.add_argument("arguments", nargs="*", help="For pytest. Default: every test.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(check((given.venv or Path(scratch)).absolute(), given.torch, given.arguments))


if __name__ == "__main__":
    main()
