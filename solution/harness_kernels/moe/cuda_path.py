"""What the CUDA kernels have in common: how they are built and launched."""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor

from ..common import gpus, nvrtc
from ..common.checks import aligned
from ..common.counters import counters_on
from ..common.tma import Boxes
from .job import BLOCK, Job, Sizes

MOST_LOCAL_EXPERTS = 256
MOST_CHANNELS = 16_384  # a tile keeps the scales of a whole weight row in shared memory
THREADS = 384
SHARED_BYTES = 227 * 1024


class Call(ctypes.Structure):
    """As in types.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "bias", "x", "x_scale", "w1_scale", "w2_scale")),
        *((name, ctypes.c_void_p) for name in ("output", "counters")),
        ("tokens", ctypes.c_uint32),
        ("first_expert", ctypes.c_int32),
        ("factor", ctypes.c_float),
    )


def supports(job: Job) -> bool:
    """Aligned tensors, and groups that divide evenly among a warp's lanes."""
    return (
        gpus.gpu_of(job.x.device).paths.cuda
        and job.sizes.experts % 32 == 0
        and 32 % job.sizes.groups == 0
        and job.sizes.local_experts <= MOST_LOCAL_EXPERTS
        and max(job.sizes.hidden, job.sizes.intermediate) <= MOST_CHANNELS
        and aligned(job.logits, job.bias, job.x, job.output)
    )


@functools.cache
def build(source: Path, sizes: Sizes, logit: torch.dtype, bias: torch.dtype, **constants: int) -> nvrtc.Build:
    """Nothing in it depends on the number of tokens."""
    numbers = {name.upper(): value for name, value in (sizes._asdict() | constants).items()}
    settings = nvrtc.declare({"Logit": logit, "Bias": bias, **numbers})
    return nvrtc.Build(source, f"moe_{source.stem}", THREADS, SHARED_BYTES, settings)


def _boxes(weights: Tensor, box: tuple[int, int]) -> Boxes:
    experts, rows, width = weights.shape
    sizes = (BLOCK // 2, experts * rows, width // BLOCK)  # in 16-bit numbers
    return Boxes(weights.data_ptr(), sizes, (width, BLOCK), (BLOCK // 2, *box), l2_promotion=256)


def launch(
    built: nvrtc.Build, job: Job, w1_box: tuple[int, int], w2_box: tuple[int, int], scratch: nvrtc.Argument
) -> None:
    """Queue a block for each multiprocessor. TMA fetches weights in boxes of so many rows and blocks."""
    gpu, counters = gpus.gpu_of(job.x.device), counters_on(job.x.device)
    tensors = (job.logits, job.bias, job.x, job.x_scale, job.w1_scale, job.w2_scale, job.output, counters)
    call = Call(*map(Tensor.data_ptr, tensors), job.tokens, job.first_expert, job.factor)
    maps = [_boxes(job.w1, w1_box), _boxes(job.w2, w2_box)]
    nvrtc.launch(built, gpu, (gpu.multiprocessors, 1), [call, maps, scratch])
