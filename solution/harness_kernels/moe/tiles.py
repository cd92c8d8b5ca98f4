"""The path for many tokens on Hopper: one launch of tiles.cu."""

import ctypes
from pathlib import Path

import torch
import triton

from ..common import gpus, nvrtc
from . import cuda_path
from .job import BLOCK, Job

TILE_ROWS = 128

_SOURCE = Path(__file__).with_name("tiles.cu")


class Scratch(ctypes.Structure):
    """As in tiles_layout.cuh."""

    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("lists", "unserved", "progress", "x_scale", "inner", "inner_scale")
        ),
        ("most_tiles", ctypes.c_uint32),
    )


def supports(job: Job) -> bool:
    return (
        gpus.gpu_of(job.x.device).paths.wgmma
        and job.sizes.hidden % (2 * BLOCK) == 0
        and cuda_path.supports(job)
    )


def build(job: Job) -> nvrtc.Build:
    return cuda_path.build(_SOURCE, job.sizes, job.logits.dtype, job.bias.dtype, tile_rows=TILE_ROWS)


def launch(job: Job) -> None:
    sizes = job.sizes
    most_tiles = job.most_pairs // TILE_ROWS + sizes.local_experts
    byte_counts = (  # of Scratch's fields
        8 * sizes.local_experts * job.tokens,
        job.tokens,
        4 * (2 + sizes.hidden // BLOCK + most_tiles),
        job.tokens * 16 * triton.cdiv(sizes.hidden, 4 * BLOCK),
        most_tiles * TILE_ROWS * sizes.intermediate,
        most_tiles * TILE_ROWS * 16 * triton.cdiv(sizes.intermediate, 4 * BLOCK),
    )
    buffers = [job.x.new_empty(count, dtype=torch.uint8) for count in byte_counts]
    if sizes.intermediate % (4 * BLOCK):  # scales are copied in fours, those past a row's last included
        buffers[-1].zero_()
    scratch = Scratch(*map(torch.Tensor.data_ptr, buffers), most_tiles)
    cuda_path.launch(build(job), job, (BLOCK // 2, 1), (BLOCK, 1), scratch)
