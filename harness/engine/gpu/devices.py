"""Finding GPUs without importing torch, and showing each child process just its own."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.schema.device import CPU, Device
from harness.schema.errors import InputError


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def gpu_count() -> int:
    """The GPUs that the installed torch can use."""
    return len(_gpus()) if _torch_cuda() else 0


def device_names(given: Sequence[str]) -> list[str]:
    """Each may list several, with commas."""
    return [part.strip() for listed in given for part in listed.split(",")]


def choose_devices(names: Sequence[str] = ()) -> list[Device]:
    """`cpu`, `cuda`, `cuda:N` or `all`, as `cpu` and `cuda:N`. None given: the first GPU, else the CPU."""
    chosen: list[Device] = []
    for name in device_names(names):
        match = re.fullmatch(r"cpu|all|cuda(?::(\d{1,4}))?", name)
        if not match:
            raise InputError(f"unknown device {name!r}", remedy="Use cpu, cuda, cuda:N or all.")
        if name == CPU:
            chosen.append(CPU)
            continue
        index, count = int(match[1] or 0), gpu_count()
        if index >= count:
            cause = f"there is no {name}: torch sees {count} GPU(s)" if count else "torch sees no GPU"
            raise InputError(cause, remedy="Check nvidia-smi and your torch build, or use --device cpu.")
        chosen += [Device(f"cuda:{i}") for i in (range(count) if name == "all" else [index])]
    if len({device.is_gpu for device in chosen}) > 1:
        raise InputError("one run cannot mix the CPU with GPUs", remedy="Their times do not compare.")
    chosen = list(dict.fromkeys(chosen)) or [Device("cuda:0") if gpu_count() else CPU]
    if chosen[0].is_gpu:
        _check_driver()
    return chosen


def _check_driver() -> None:
    """A driver runs any CUDA of its own major version, and older ones."""
    import pynvml

    wanted, newest = _torch_cuda(), 0
    with suppress(pynvml.NVMLError):
        newest = pynvml.nvmlSystemGetCudaDriverVersion_v2()  # libcuda's, so cuda-compat counts
    if newest and newest // 1000 < int(wanted.partition(".")[0]):
        supported = f"{newest // 1000}.{newest % 1000 // 10}"
        raise InputError(
            f"torch is built for CUDA {wanted}, and the NVIDIA driver supports only CUDA {supported}",
            remedy=f"Update the driver, install a torch for CUDA {newest // 1000}, or use --device cpu.",
        )


def hardware_name(device: str) -> str:
    if Device(device).is_gpu:
        return _gpu(device).name
    with suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return f"CPU: {model[1]}"
    return f"CPU: {platform.processor() or platform.machine()}"


def gpu_uuid(device: str) -> str:
    import pynvml

    return str(pynvml.nvmlDeviceGetUUID(_gpu(device).handle))


def free_bytes(device: str) -> int:
    """Of the GPU's memory. 0 if NVML cannot say."""
    import pynvml

    with suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(_gpu(device).handle).free)
    return 0


def nvml_handle(device: str) -> object | None:
    """None where CUDA works and NVML does not."""
    with suppress(IndexError):
        return _gpu(device).handle
    return None


def inherited() -> dict[str, str]:
    """pytest's variable changes with every test, and would cost a warm Bench its processes each time."""
    return {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "PYTEST_CURRENT_TEST")}


def environment_for(device: Device) -> dict[str, str]:
    """Triton reads TRITON_INTERPRET when it is imported, so the choice is made as a process starts."""
    variables = inherited()
    if not device.is_gpu:
        # The processes take turns, so threads that spin for more work would only hold up the next.
        idle_threads_sleep = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
        return idle_threads_sleep | variables | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    # CUDA puts the fastest card first unless it is told to number them as NVML and nvidia-smi do.
    return variables | {"CUDA_VISIBLE_DEVICES": _gpu(device).label, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class _Gpu(NamedTuple):
    label: str  # as CUDA_VISIBLE_DEVICES writes it
    name: str
    handle: object


def _gpu(device: str) -> _Gpu:
    return _gpus()[int(device.partition(":")[2] or 0)]


def _gpus() -> list[_Gpu]:
    return _visible(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _visible(visible: str | None) -> list[_Gpu]:
    """Those in CUDA_VISIBLE_DEVICES, by index or by the start of a UUID. Like CUDA, stop at a bad entry."""
    import pynvml

    gpus = []
    with suppress(pynvml.NVMLError):  # no driver, or no such GPU
        pynvml.nvmlInit()
        indices = range(pynvml.nvmlDeviceGetCount())
        for label in map(str, indices) if visible is None else map(str.strip, visible.split(",")):
            if label.isdecimal():
                found = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in indices if i == int(label)]
            elif label.startswith("MIG-"):
                found = [pynvml.nvmlDeviceGetHandleByUUID(label)]
            else:
                handles = map(pynvml.nvmlDeviceGetHandleByIndex, indices if label.startswith("GPU-") else ())
                found = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(label)]
            if len(found) != 1:
                break
            gpus.append(_Gpu(label, pynvml.nvmlDeviceGetName(found[0]), found[0]))
    return gpus


def _torch_cuda() -> str:
    """The CUDA version that the installed torch is built for, or "" for a build without."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return ""
    versions = Path(spec.origin).with_name("version.py").read_text()
    return found[1] if (found := re.search(r"^cuda\b.*= ['\"](\d[\d.]*)", versions, re.M)) else ""
