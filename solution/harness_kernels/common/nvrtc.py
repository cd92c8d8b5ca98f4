"""Compiles CUDA C++ on first use and launches it, with the NVRTC and driver bindings that torch installs."""

import contextlib
import ctypes
import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.cache import get_cache_manager

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*")([^"\n]+)', re.MULTILINE)


@functools.cache
def available() -> bool:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError):
        return False
    return True


def _checked(status: Any, *results: Any) -> Any:
    if int(status) != 0:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return results[0] if len(results) == 1 else results


def read_sources(path: Path) -> tuple[str, dict[str, str]]:
    """The text of a .cu file, and of each header that it reaches, by bare name: NVRTC knows no folders.

    Give the file's name as a plain string in the module beside it, which is how the packer finds it.
    A header that is not on disk is the caller's to add.
    """
    texts: dict[str, str] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()).name not in texts:
            text = file.read_text(encoding="utf-8")
            texts[file.name] = _INCLUDE.sub(lambda found: found[1] + Path(found[2]).name, text)
            pending += filter(Path.is_file, (file.parent / name for _, name in _INCLUDE.findall(text)))
    return texts.pop(path.name), texts


def compile_cubin(source: str, headers: dict[str, str], architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90a". Needs no GPU; kept in Triton's cache folder."""
    from cuda.bindings import nvrtc

    options = [b"--std=c++17", f"--gpu-architecture={architecture}".encode()]
    identity = repr((source, sorted(headers.items()), options, _checked(*nvrtc.nvrtcVersion())))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    if cached := cache.get_file("kernel.cubin"):
        return Path(cached).read_bytes()

    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]) != 0:
            log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot compile for {architecture}:\n{log.decode(errors='replace')}")
        cubin = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(bytes(cubin), "kernel.cubin")
    return bytes(cubin)


class Boxes(NamedTuple):
    """A tensor of 16-bit numbers that TMA reads box by box. Axes are listed innermost first."""

    address: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all axes but the first, which is dense
    box: tuple[int, ...]
    l2_promotion: int = 128  # bytes that L2 fetches together: 64, 128 or 256


@functools.lru_cache(maxsize=1024)  # torch hands out the same addresses again and again
def tensor_map(boxes: Boxes) -> bytes:
    """TMA's description of `boxes`, with 128-byte swizzling and zeros past the tensor's end."""
    from cuda.bindings import driver

    encoded = _checked(
        *driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(boxes.sizes),
            boxes.address,
            [driver.cuuint64_t(size) for size in boxes.sizes],
            [driver.cuuint64_t(stride) for stride in boxes.byte_strides],
            [driver.cuuint32_t(size) for size in boxes.box],
            [driver.cuuint32_t(1) for _ in boxes.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{boxes.l2_promotion}B"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    descriptor = ctypes.string_at(encoded.getPtr(), 128)
    return patch_small_map(descriptor, boxes, _checked(*driver.cuDriverGetVersion()))


def patch_small_map(descriptor: bytes, boxes: Boxes, driver_version: int) -> bytes:
    """Drivers up to 13.1 can set bit 85 for a tensor under 128 KiB, and Blackwell then reads outside it."""
    strides = zip(boxes.sizes, (2, *boxes.byte_strides), strict=True)
    memory_bytes = 2 + sum((size - 1) * stride for size, stride in strides)
    if driver_version > 13010 or memory_bytes >= 128 * 1024:
        return descriptor
    return (int.from_bytes(descriptor, "little") & ~(1 << 85)).to_bytes(len(descriptor), "little")


def allocate_zeros(words: int, stream: torch.cuda.Stream) -> int:
    """The address of 32-bit zeros that are never freed. Call it inside `Kernel.on_device`.

    A tensor would not do: made while torch.compile warms up a CUDA graph, it would lie in that graph's pool.
    """
    from cuda.bindings import driver

    address = _checked(*driver.cuMemAlloc(4 * words))
    _checked(*driver.cuMemsetD32Async(address, 0, words, driver.CUstream(stream.cuda_stream)))
    return int(address)


class Kernel:
    """A function of a cubin whose parameters are structures, loaded on one device."""

    def __init__(self, cubin: bytes, name: str, device: int, threads: int, shared_bytes: int) -> None:
        from cuda.bindings import driver

        self._driver, self._device, self._block = driver, device, (threads, 1, 1, shared_bytes)
        self._context = _checked(*driver.cuDevicePrimaryCtxRetain(_checked(*driver.cuDeviceGet(device))))
        with self.on_device():
            module = _checked(*driver.cuModuleLoadData(cubin))
            self._function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(*driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def resident_clusters(self, size: int) -> int:
        """How many clusters run at once, of a kernel that declares clusters of `size` blocks; 0 if none fits.

        Call it before the first launch: it also permits sizes above 8.
        """
        driver, config = self._driver, self._driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = self._block
        permission = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        with self.on_device():
            _checked(*driver.cuFuncSetAttribute(self._function, permission, 1))
            status, count = driver.cuOccupancyMaxActiveClusters(self._function, config)
        return 0 if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else _checked(status, count)

    def launch(
        self, grid: tuple[int, int], *arguments: ctypes.Structure | ctypes.Array | ctypes.c_void_p
    ) -> None:
        """Queue the kernel on torch's current stream. Call it inside `on_device`."""
        stream = self._driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape = (*grid, 1, *self._block)
        _checked(*self._driver.cuLaunchKernel(self._function, *shape, stream, ctypes.addressof(pointers), 0))

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """The calling thread may have another device's context, or none yet."""
        _checked(*self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()
