"""Builds the CUDA kernels, whose blocks work in clusters, and finds what size of cluster a GPU can run."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import nvrtc

ARCHITECTURES = {(9, 0): "sm_90a", (10, 0): "sm_100a"}


class Build(NamedTuple):
    """All that is fixed when a kernel is compiled."""

    source: Path
    function: str
    threads: int
    shared_bytes: int
    cluster: int
    constants: tuple[tuple[str, int], ...] = ()

    def sources(self) -> tuple[str, dict[str, str]]:
        """The kernel's text and its headers, the generated one included."""
        sizes = (("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes), ("CLUSTER", self.cluster))
        lines = [f"constexpr unsigned {name} = {int(value)};\n" for name, value in (*sizes, *self.constants)]
        text, headers = nvrtc.read_sources(self.source)
        return text, headers | {"settings.h": "".join(lines)}


class Gpu(NamedTuple):
    number: int
    architecture: str
    multiprocessors: int


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None if the CUDA kernels cannot be built for the device."""
    if device.type != "cuda" or torch.version.hip is not None or not nvrtc.available():
        return None
    properties = torch.cuda.get_device_properties(device)
    architecture = ARCHITECTURES.get((properties.major, properties.minor))
    return Gpu(device.index, architecture, properties.multi_processor_count) if architecture else None


def aligned(*tensors: Tensor) -> bool:
    return all(tensor.data_ptr() % 16 == 0 for tensor in tensors)


@functools.cache
def _load(build: Build, gpu: Gpu) -> tuple[nvrtc.Kernel, int]:
    cubin = nvrtc.compile_cubin(*build.sources(), gpu.architecture)
    kernel = nvrtc.Kernel(cubin, build.function, gpu.number, build.threads, build.shared_bytes)
    return kernel, kernel.resident_clusters(build.cluster)


def resident(build: Build, gpu: Gpu) -> int:
    """How many clusters run at once."""
    return _load(build, gpu)[1]


def largest(build_for: Callable[[int], Build], most: int, gpu: Gpu) -> Build:
    """The build with the largest clusters, of at most `most` blocks, that the GPU can run.

    A part of a GPU, as MIG makes, may have too few multiprocessors for some.
    """
    for size in (16, 8, 4, 2):
        if size <= most and resident(build := build_for(size), gpu):
            return build
    return build_for(1)


def launch(build: Build, gpu: Gpu, count: int, arguments: ctypes.Structure) -> None:
    """Queue `count` clusters on torch's current stream."""
    kernel, _ = _load(build, gpu)
    with kernel.on_device():
        kernel.launch((count * build.cluster, 1), arguments)
