"""What the CUDA kernels have in common: how they are built and launched."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import nvrtc
from .job import BLOCK, Job, Sizes

ARCHITECTURE = "sm_90a"
MOST_LOCAL_EXPERTS = 256
MOST_CHANNELS = 16_384  # a tile keeps the scales of a whole weight row in shared memory
THREADS = 384
SHARED_BYTES = 227 * 1024

_TYPES = {torch.float32: "float", torch.bfloat16: "bf16", torch.float16: "f16"}
_COUNTERS = 32 * (1 + MOST_LOCAL_EXPERTS)


class Build(NamedTuple):
    """All that is fixed when a kernel is compiled. None of it depends on the number of tokens."""

    source: Path
    sizes: Sizes
    logit: torch.dtype
    bias: torch.dtype
    constants: tuple[tuple[str, int], ...]

    @property
    def function(self) -> str:
        return f"moe_{self.source.stem}"

    def sources(self) -> tuple[str, dict[str, str]]:
        """The kernel's text and its headers, the generated one included."""
        numbers = self.sizes._asdict() | {"threads": THREADS, "shared_bytes": SHARED_BYTES}
        lines = [f"using Logit = {_TYPES[self.logit]};", f"using Bias = {_TYPES[self.bias]};"]
        lines += [f"constexpr u32 {name.upper()} = {n};" for name, n in (*numbers.items(), *self.constants)]
        text, headers = nvrtc.read_sources(self.source)
        return text, headers | {"settings.h": "\n".join([*lines, ""])}


class Call(ctypes.Structure):
    """As in types.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "bias", "x", "x_scale", "w1_scale", "w2_scale")),
        *((name, ctypes.c_void_p) for name in ("output", "counters")),
        ("tokens", ctypes.c_uint32),
        ("first_expert", ctypes.c_int32),
        ("factor", ctypes.c_float),
    )


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """0 if the CUDA kernels cannot be built for the device."""
    if device.type != "cuda" or torch.version.hip is not None or not nvrtc.available():
        return 0
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count if (properties.major, properties.minor) == (9, 0) else 0


def supports(job: Job) -> bool:
    """Hopper, aligned tensors, and groups that divide evenly among a warp's lanes."""
    return (
        multiprocessors(job.x.device) > 0
        and job.sizes.experts % 32 == 0
        and 32 % job.sizes.groups == 0
        and job.sizes.local_experts <= MOST_LOCAL_EXPERTS
        and max(job.sizes.hidden, job.sizes.intermediate) <= MOST_CHANNELS
        and all(t.data_ptr() % 16 == 0 for t in (job.logits, job.bias, job.x, job.w1, job.w2, job.output))
    )


@functools.cache
def _load(build: Build, device: torch.device) -> nvrtc.Kernel:
    cubin = nvrtc.compile_cubin(*build.sources(), ARCHITECTURE)
    return nvrtc.Kernel(cubin, build.function, device.index, THREADS, SHARED_BYTES)


@functools.cache
def _counters_of(stream: torch.cuda.Stream) -> int:
    """Each kernel leaves them zero, which spares a launch to clear them."""
    return nvrtc.allocate_zeros(_COUNTERS, stream)


def _tensor_map(address: int, shape: torch.Size, box: tuple[int, int]) -> bytes:
    experts, rows, width = shape
    sizes = (BLOCK // 2, experts * rows, width // BLOCK)  # in 16-bit numbers
    return nvrtc.tensor_map(nvrtc.Boxes(address, sizes, (width, BLOCK), (BLOCK // 2, *box), l2_promotion=256))


def launch(
    build: Build,
    job: Job,
    w1_box: tuple[int, int],
    w2_box: tuple[int, int],
    scratch: ctypes.Structure | ctypes.c_void_p,
) -> None:
    """Queue a block for each multiprocessor. TMA fetches weights in boxes of so many rows and blocks."""
    device = job.x.device
    kernel = _load(build, device)
    with torch.cuda.device(device), kernel.on_device():
        if torch.cuda.is_current_stream_capturing():  # a graph may be replayed on any stream
            zeros = job.x.new_zeros(_COUNTERS, dtype=torch.int32)
            counters = zeros.data_ptr()
        else:
            counters = _counters_of(torch.cuda.current_stream())
        tensors = (job.logits, job.bias, job.x, job.x_scale, job.w1_scale, job.w2_scale, job.output)
        call = Call(*map(Tensor.data_ptr, tensors), counters, job.tokens, job.first_expert, job.factor)
        maps = b"".join(
            _tensor_map(w.data_ptr(), w.shape, box) for w, box in ((job.w1, w1_box), (job.w2, w2_box))
        )
        kernel.launch(
            (multiprocessors(device), 1), call, ctypes.create_string_buffer(maps, len(maps)), scratch
        )
