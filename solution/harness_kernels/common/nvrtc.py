"""Compiles CUDA C++ on first use and launches it, with the NVRTC and driver bindings that torch installs."""

import contextlib
import ctypes
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.cache import get_cache_manager

from .driver import checked
from .gpus import Gpu
from .tma import Boxes, tensor_map

# A kernel's parameter. A list becomes a structure of tensor maps.
Argument = ctypes.Structure | ctypes.c_void_p | list[Boxes]

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "float",
    torch.int32: "i32",
    torch.int64: "i64",
}

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*")([^"\n]+)', re.MULTILINE)


class Build(NamedTuple):
    """All that is fixed when a kernel is compiled.

    Give the source's name as a plain string in the module beside it, which is how the packer finds it.
    """

    source: Path
    function: str
    threads: int
    shared_bytes: int
    settings: str = ""  # from `declare`
    cluster: int = 1  # blocks, if the kernel declares clusters

    def sources(self) -> tuple[str, dict[str, str]]:
        """The kernel's text and its headers, among which is the generated settings.h."""
        shape = {"THREADS": self.threads, "SHARED_BYTES": self.shared_bytes, "CLUSTER": self.cluster}
        text, headers = read_sources(self.source)
        return text, headers | {"settings.h": declare(shape) + self.settings}

    def compile(self, architecture: str) -> bytes:
        return compile_cubin(*self.sources(), architecture, self.source.name)


def declare(settings: Mapping[str, torch.dtype | bool | int | str]) -> str:
    """C++ that names each setting: a type, a switch, an unsigned number, or the expression in a string."""

    def line(name: str, value: torch.dtype | bool | int | str) -> str:
        if isinstance(value, torch.dtype):
            return f"using {name} = {TYPES[value]};\n"
        kind = "auto" if isinstance(value, str) else "bool" if isinstance(value, bool) else "unsigned"
        return f"constexpr {kind} {name} = {value if isinstance(value, str) else int(value)};\n"

    return "".join(line(*setting) for setting in settings.items())


def read_sources(path: Path) -> tuple[str, dict[str, str]]:
    """The text of a .cu file, and of each header that it reaches, by bare name: NVRTC knows no folders."""
    texts: dict[str, str] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()).name not in texts:
            text = file.read_text(encoding="utf-8")
            texts[file.name] = _INCLUDE.sub(lambda found: found[1] + Path(found[2]).name, text)
            pending += filter(Path.is_file, (file.parent / name for _, name in _INCLUDE.findall(text)))
    return texts.pop(path.name), texts


def compile_cubin(source: str, headers: dict[str, str], architecture: str, name: str = "kernel.cu") -> bytes:
    """Machine code for an architecture such as "sm_90a". Needs no GPU; kept in Triton's cache folder."""
    from cuda.bindings import nvrtc

    options = [b"--std=c++17", b"--generate-line-info", f"--gpu-architecture={architecture}".encode()]
    identity = repr((name, source, sorted(headers.items()), options, checked(*nvrtc.nvrtcVersion())))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    if cached := cache.get_file("kernel.cubin"):
        return Path(cached).read_bytes()

    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(names), texts, names))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]) != 0:
            log = bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot compile for {architecture}:\n{log.decode(errors='replace')}")
        cubin = bytearray(checked(*nvrtc.nvrtcGetCUBINSize(program)))
        checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(bytes(cubin), "kernel.cubin")
    return bytes(cubin)


def launch(build: Build, gpu: Gpu, grid: tuple[int, int], *calls: Sequence[Argument]) -> None:
    """Queue `grid` blocks on torch's current stream for each list of arguments, with no host work between."""
    from cuda.bindings import driver

    function, shape = _load(build, gpu), (*grid, 1, build.threads, 1, 1, build.shared_bytes)
    stream = driver.CUstream(torch.cuda.current_stream(gpu.number).cuda_stream)
    with _context_of(gpu):
        values = [list(map(_encoded, arguments)) for arguments in calls]
        for pointers in [(ctypes.c_void_p * len(each))(*map(ctypes.addressof, each)) for each in values]:
            checked(*driver.cuLaunchKernel(function, *shape, stream, ctypes.addressof(pointers), 0))


def _encoded(argument: Argument) -> Any:
    if isinstance(argument, list):
        return ctypes.create_string_buffer(b"".join(map(tensor_map, argument)))
    return argument


@functools.cache
def resident_clusters(build: Build, gpu: Gpu) -> int:
    """How many of the build's clusters run at once; 0 if none fits."""
    from cuda.bindings import driver

    function, config = _load(build, gpu), driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = build.cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = build.threads, 1, 1
    config.sharedMemBytes = build.shared_bytes
    with _context_of(gpu):
        status, count = driver.cuOccupancyMaxActiveClusters(function, config)
    return 0 if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else checked(status, count)


@functools.cache
def _load(build: Build, gpu: Gpu) -> Any:
    from cuda.bindings import driver

    cubin, attribute = build.compile(gpu.architecture), driver.CUfunction_attribute
    attributes = {
        attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: build.shared_bytes,
        attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: int(build.cluster > 8),
    }
    with _context_of(gpu):
        module = checked(*driver.cuModuleLoadData(cubin))
        function = checked(*driver.cuModuleGetFunction(module, build.function.encode()))
        for name, value in attributes.items():
            checked(*driver.cuFuncSetAttribute(function, name, value))
    return function


@functools.cache
def _primary_context(number: int) -> Any:
    from cuda.bindings import driver

    return checked(*driver.cuDevicePrimaryCtxRetain(checked(*driver.cuDeviceGet(number))))


@contextlib.contextmanager
def _context_of(gpu: Gpu) -> Iterator[None]:
    """The calling thread may have another device's context, or none yet."""
    from cuda.bindings import driver

    checked(*driver.cuCtxPushCurrent(_primary_context(gpu.number)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
