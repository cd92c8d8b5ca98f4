"""What `sanitize` and `profile` share: finding NVIDIA's tools, and starting a candidate under one."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.engine.engine import Engine
from harness.schema import UNDER_TOOL
from harness.schema.errors import InputError
from harness.schema.result import Result, errors_in

_NO_RETURN = {
    "build-error",
    "does-not-compile",
    "exception",
    "crash",
    "timeout",
    "gpu-fault",
    "out-of-memory",
}


def has_gpu(engine: Engine, command: str) -> bool:
    if engine.ray:
        raise InputError(f"`{command}` reads the tool's files on this machine", remedy="Run it without Ray.")
    return engine.backend.device.is_gpu


def call_failed(result: Result) -> bool:
    """Whether the solution is to blame for a call that did not return."""
    return result.verdict == "fail" and any(f.code in _NO_RETURN for f in errors_in(result.findings))


def find_tool(name: str) -> str | None:
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return shutil.which(name) or shutil.which(name, path=Path(toolkit, "bin"))


def not_found(name: str) -> str:
    return (
        f"`{name}` was not found. It comes with the CUDA toolkit: add its folder to PATH, or set CUDA_HOME."
    )


def launch_prefix(command: Sequence[str], variables: Sequence[str]) -> list[str]:
    """`variables` are arguments of `env`."""
    return ["env", *variables, f"{UNDER_TOOL}=1", *command]


def file_argument(path: Path) -> str:
    """Both tools expand macros such as %p in the names of the files that they write."""
    return str(path).replace("%", "%%")


def read_log(path: Path) -> str:
    """Empty if the tool did not get as far as writing one."""
    return path.read_text(errors="replace") if path.exists() else ""


def short_name(function: str) -> str:
    """A C++ function without its return type, template arguments and parameters."""
    name, count = function.replace("(anonymous namespace)::", "").replace("<unnamed>::", ""), 1
    while count:
        name, count = re.subn(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]", "", name)
    return words[-1] if (words := name.removesuffix(" const").split()) else function
