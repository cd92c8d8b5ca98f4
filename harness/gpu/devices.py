"""Finding GPUs without importing torch, and showing each child process just its own."""

import ctypes
import functools
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.formats.errors import InputError


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def gpu_count() -> int:
    """The GPUs that the installed torch can use."""
    return len(_gpus()) if _torch_has_cuda() else 0


def choose_devices(names: Sequence[str] = ()) -> list[str]:
    """`cpu`, `cuda`, `cuda:N` or `all`, as `cpu` and `cuda:N`. None given: the first GPU, else the CPU."""
    chosen = []
    for name in [part.strip() for listed in names for part in listed.split(",")]:
        match = re.fullmatch(r"cpu|all|cuda(?::(\d{1,4}))?", name)
        if not match:
            raise InputError(f"unknown device {name!r}", remedy="Use cpu, cuda, cuda:N or all.")
        if name == "cpu":
            chosen.append(name)
            continue
        index, count = int(match[1] or 0), gpu_count()
        if index >= count:
            cause = f"there is no {name}: torch sees {count} GPU(s)" if count else "torch sees no GPU"
            raise InputError(cause, remedy="Check nvidia-smi and your torch build, or use --device cpu.")
        chosen += [f"cuda:{i}" for i in (range(count) if name == "all" else [index])]
    if "cpu" in chosen and set(chosen) != {"cpu"}:
        raise InputError("one run cannot mix the CPU with GPUs", remedy="Their times do not compare.")
    return list(dict.fromkeys(chosen)) or ["cuda:0" if gpu_count() else "cpu"]


def likely_devices(names: Sequence[str] = ()) -> list[str]:
    """A guess at `choose_devices`, which has to wait for CUDA's driver. It may be wrong or incomplete."""
    if "cpu" in names or not _torch_has_cuda():
        return ["cpu"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = int(match[1]) if names and (match := re.match(r"cuda:(\d{1,4})", names[0])) else 0
    return [] if visible and index > visible.count(",") else [f"cuda:{index}"]


def hardware_name(device: str) -> str:
    if device != "cpu":
        return _gpu(device)["name"]
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return f"CPU: {model[1]}"
    return f"CPU: {platform.processor() or platform.machine()}"


def environment_for(device: str) -> dict[str, str]:
    """Triton reads TRITON_INTERPRET when it is imported, so the choice is made as a process starts."""
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if device == "cpu":
        return variables | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    index = int(device.partition(":")[2] or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return variables | {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


def other_programs(device: str) -> list[str]:
    """The programs that hold this GPU now, as far as nvidia-smi can see them."""
    if device == "cpu":
        return []
    query = ["--query-compute-apps=pid,process_name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(
            ["nvidia-smi", f"--id=GPU-{uuid.UUID(_gpu(device)['uuid'])}", *query],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=10,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.partition(", ") for line in listing.stdout.splitlines())
    return [f"{name} (pid {pid})" for pid, _, name in rows if pid.isdigit() and int(pid) != os.getpid()]


def _gpu(device: str) -> dict[str, str]:
    return _gpus()[int(device.partition(":")[2] or 0)]


@functools.cache
def _gpus() -> list[dict[str, str]]:
    """From another process: one that has loaded the driver is slower to exit."""
    program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("list_gpus.py"))]
    listing = subprocess.run(program, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        return list(json.loads(listing.stdout.splitlines()[-1]))
    except (IndexError, ValueError):  # no driver
        return []


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return not re.search(r"^cuda\b.*= None$", Path(spec.origin).with_name("version.py").read_text(), re.M)
