"""The path for few tokens on Hopper: one launch of slices.cu."""

import ctypes
from pathlib import Path

import triton

from ..common import gpus, nvrtc
from . import cuda_path
from .job import Job

# With more, it gains 4% on tiles.cu if the routing is even, and loses more if it is not.
MOST_TOKENS = 64
MOST_PAIRS = 1024

_SOURCE = Path(__file__).with_name("slices.cu")


def supports(job: Job) -> bool:
    return job.tokens <= MOST_TOKENS and job.most_pairs <= MOST_PAIRS and cuda_path.supports(job)


def _down_rows(hidden: int, multiprocessors: int) -> int:
    """A block keeps a slice of the output to the end, so every block should get as many."""
    rounds = triton.cdiv(hidden, 64 * multiprocessors)
    return 8 * triton.cdiv(hidden, 8 * rounds * multiprocessors)


def build(job: Job, multiprocessors: int) -> nvrtc.Build:
    rows = _down_rows(job.sizes.hidden, multiprocessors)
    constants = {"most_tokens": MOST_TOKENS, "most_pairs": MOST_PAIRS, "down_rows": rows}
    return cuda_path.build(_SOURCE, job.sizes, job.logits.dtype, job.bias.dtype, **constants)


def launch(job: Job) -> None:
    blocks = gpus.gpu_of(job.x.device).multiprocessors
    inner = job.output.new_empty((job.most_pairs, job.sizes.intermediate))
    boxes = (16, 8), (_down_rows(job.sizes.hidden, blocks), 4)  # as Up and Down in slices_layout.cuh
    cuda_path.launch(build(job, blocks), job, *boxes, ctypes.c_void_p(inner.data_ptr()))
