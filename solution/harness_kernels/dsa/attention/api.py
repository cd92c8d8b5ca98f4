"""Sparse attention: the library function, and the entry for dsa_sparse_attention_*_ps64."""

import math

import torch
from torch import Tensor

from ...common.checks import check_runnable, expect, expect_contiguous
from ...common.ops import mutating_op
from ..sizes import CKV_SIZE, HEADS, KPE_SIZE, TOP_K
from . import cuda_path, triton_path

_BF16 = (torch.bfloat16,)


@mutating_op("sparse_attention", mutates=("output", "lse"))
def _attend(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    kpe: Tensor,
    indices: Tensor,
    sm_scale: float,
    output: Tensor,
    lse: Tensor,
) -> None:
    check_runnable(indices.device)
    if len(indices):
        tensors = (indices.contiguous(), q_nope.contiguous(), q_pe.contiguous(), ckv, kpe, output, lse)
        path = cuda_path if cuda_path.supports(*tensors) else triton_path
        path.launch(*tensors, sm_scale * math.log2(math.e))


def sparse_attention(
    q_nope: Tensor,  # [T, 16, 512] bf16
    q_pe: Tensor,  # [T, 16, 64] bf16
    ckv_cache: Tensor,  # [pages, page size, 512] bf16
    kpe_cache: Tensor,  # [pages, page size, 64] bf16
    sparse_indices: Tensor,  # [T, 2048] int32: page * page size + offset, or -1
    sm_scale: float,
    output: Tensor | None = None,  # [T, 16, 512] bf16
    lse: Tensor | None = None,  # [T, 16] fp32
) -> tuple[Tensor, Tensor]:
    """Each token attends to the cache rows that its indices name. Returns `output` and `lse`.

        x = sm_scale * (q_nope @ ckv.T + q_pe @ kpe.T)
        output = softmax(x) @ ckv
        lse = log2(sum(exp(x)))

    An index outside the cache is padding, wherever it stands. A token with only padding gets zeros and -inf.
    """
    expect("q_nope", q_nope, ("tokens", HEADS, CKV_SIZE), _BF16)
    tokens, device = q_nope.shape[0], q_nope.device
    expect("q_pe", q_pe, (tokens, HEADS, KPE_SIZE), _BF16, device)
    expect("ckv_cache", ckv_cache, ("pages", "page size", CKV_SIZE), _BF16, device)
    expect("kpe_cache", kpe_cache, (*ckv_cache.shape[:2], KPE_SIZE), _BF16, device)
    expect("sparse_indices", sparse_indices, (tokens, TOP_K), (torch.int32,), device)
    if not isinstance(sm_scale, int | float):  # reading a tensor would wait for the GPU
        raise TypeError(f"sm_scale must be a number, not {type(sm_scale).__name__}")
    if output is None:
        output = q_nope.new_empty(q_nope.shape)
    if lse is None:
        lse = q_nope.new_empty((tokens, HEADS), dtype=torch.float32)
    expect_contiguous("output", output, q_nope.shape, _BF16, device)
    expect_contiguous("lse", lse, (tokens, HEADS), (torch.float32,), device)
    _attend(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, float(sm_scale), output, lse)
    return output, lse
