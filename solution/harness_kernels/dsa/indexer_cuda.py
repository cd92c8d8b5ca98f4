"""The fast path of the indexer, for tables that can hold a long row: launches indexer.cu."""

import ctypes
import functools
from pathlib import Path

import torch
import triton
from torch import Tensor

from . import clusters
from .sizes import PAGE_SIZE

_SOURCE = Path(__file__).with_name("indexer.cu")
_THREADS = 384
_PAGES_IN_FLIGHT = 9  # that a block's registers hold


class Arguments(ctypes.Structure):
    """As in indexer.cu."""

    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("lengths", "table", "chosen", "q", "cache", "weights", "scratch")
        ),
        *((name, ctypes.c_uint32) for name in ("batch", "columns", "pages")),
    )


def _capacity(columns: int, cluster: int) -> int:
    """The pages whose scores stay in shared memory, or 0 if scores go through scratch memory."""
    warps = _THREADS // 32  # each selects among whole pages
    pages = triton.cdiv(columns, warps) * warps
    return pages if pages <= _PAGES_IN_FLIGHT * cluster else 0


def build(columns: int, wgmma: bool, cluster: int) -> clusters.Build:
    constants = (("CAPACITY", _capacity(columns, cluster)), ("WGMMA", wgmma))
    return clusters.Build(_SOURCE, "top_k", _THREADS, 60 * 1024, cluster, constants)


def supports(lengths: Tensor, table: Tensor, chosen: Tensor, q: Tensor, cache: Tensor, _: Tensor) -> bool:
    return clusters.gpu_of(table.device) is not None and clusters.aligned(chosen, q, cache)


def launch(lengths: Tensor, table: Tensor, chosen: Tensor, q: Tensor, cache: Tensor, weights: Tensor) -> None:
    gpu, (batch, columns) = clusters.gpu_of(table.device), table.shape
    assert gpu is not None
    # As a rule few of a small batch's rows are long, so each gets many blocks.
    build_for = functools.partial(build, columns, gpu.architecture == "sm_90a")
    built = clusters.largest(build_for, 4 * gpu.multiprocessors // batch, gpu)
    count = min(batch, clusters.resident(built, gpu))
    # Each call's own, so that calls on two streams share none.
    scores = 0 if _capacity(columns, built.cluster) else count * columns * PAGE_SIZE
    scratch = table.new_empty(scores, dtype=torch.float32)
    pointers = map(Tensor.data_ptr, (lengths, table, chosen, q, cache, weights, scratch))
    clusters.launch(built, gpu, count, Arguments(*pointers, batch, columns, len(cache)))
