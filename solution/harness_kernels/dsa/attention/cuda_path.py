"""The fast path of sparse attention: launches attention.cu, a cluster of blocks to each token."""

import ctypes
from pathlib import Path

from torch import Tensor

from ...common import gpus, nvrtc
from ...common.checks import aligned
from .. import clusters

_SOURCE = Path(__file__).with_name("attention.cu")


class Arguments(ctypes.Structure):
    """As in layout.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("indices", "q_nope", "q_pe", "ckv", "kpe", "output", "lse")),
        *((name, ctypes.c_uint32) for name in ("rows", "ckv_stride", "kpe_stride")),
        ("scale", ctypes.c_float),
    )


def build(cluster: int) -> nvrtc.Build:
    return nvrtc.Build(_SOURCE, "sparse_attention", 384, 202 * 1024, cluster=cluster)


def _has_even_rows(cache: Tensor) -> bool:
    page, row, channel = cache.stride()
    return channel == 1 and row % 8 == 0 and row < 2**31 and page == cache.shape[1] * row


def supports(
    indices: Tensor, q_nope: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor, output: Tensor, lse: Tensor
) -> bool:
    return (
        gpus.gpu_of(indices.device).paths.cuda
        and _has_even_rows(ckv)
        and _has_even_rows(kpe)
        and aligned(indices, q_nope, q_pe, ckv, kpe, output)
    )


def launch(
    indices: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    output: Tensor,
    lse: Tensor,
    log2_scale: float,
) -> None:
    gpu, tokens = gpus.gpu_of(indices.device), len(indices)
    pointers = map(Tensor.data_ptr, (indices, q_nope, q_pe, ckv, kpe, output, lse))
    rows = min(ckv.shape[0] * ckv.shape[1], 2**31)  # As unsigned numbers, negative indices lie above this.
    arguments = Arguments(*pointers, rows, 2 * ckv.stride(1), 2 * kpe.stride(1), log2_scale)
    # In a small batch some row is short as a rule, and its cluster soon makes room for one that waits.
    built = clusters.largest(build, gpu.multiprocessors // tokens, gpu, at_once=tokens - (1 < tokens <= 8))
    nvrtc.launch(built, gpu, (tokens * built.cluster, 1), [arguments])
