"""The fast path of the indexer, for tables that can hold a long row: launches indexer.cu."""

import ctypes
import functools
from pathlib import Path

import torch
import triton
from torch import Tensor

from ...common import gpus, nvrtc
from ...common.checks import aligned
from .. import clusters
from ..sizes import PAGE_SIZE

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


@functools.lru_cache(maxsize=1024)
def build(columns: int, wgmma: bool, cluster: int) -> nvrtc.Build:
    settings = nvrtc.declare({"CAPACITY": _capacity(columns, cluster), "WGMMA": wgmma})
    return nvrtc.Build(_SOURCE, "top_k", _THREADS, 60 * 1024, settings, cluster)


def supports(lengths: Tensor, table: Tensor, chosen: Tensor, q: Tensor, cache: Tensor, _: Tensor) -> bool:
    return gpus.gpu_of(table.device).paths.cuda and aligned(chosen, q, cache)


def launch(lengths: Tensor, table: Tensor, chosen: Tensor, q: Tensor, cache: Tensor, weights: Tensor) -> None:
    gpu, (batch, columns) = gpus.gpu_of(table.device), table.shape
    # As a rule few of a small batch's rows are long, so each gets many blocks.
    build_for = functools.partial(build, columns, gpu.paths.wgmma)
    built = clusters.largest(build_for, 4 * gpu.multiprocessors // batch, gpu)
    count = min(batch, nvrtc.resident_clusters(built, gpu))
    # Each call's own, so that calls on two streams share none.
    scores = 0 if _capacity(columns, built.cluster) else count * columns * PAGE_SIZE
    scratch = table.new_empty(scores, dtype=torch.float32)
    pointers = map(Tensor.data_ptr, (lengths, table, chosen, q, cache, weights, scratch))
    nvrtc.launch(built, gpu, (count * built.cluster, 1), [Arguments(*pointers, batch, columns, len(cache))])
