"""The portable path of sparse attention: one program to each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.portable import dot, loop_bound, narrow, store
from ..sizes import CKV_SIZE, HEADS, KPE_SIZE, TOP_K


@triton.jit
def _gather(cache, strides, page, offset, valid, SIZE: tl.constexpr):
    rows = page * strides[0] + offset * strides[1]
    channels = tl.arange(0, SIZE).to(tl.int64) * strides[2]
    return tl.load(cache + rows[:, None] + channels[None, :], valid[:, None], 0.0)


@triton.jit
def sparse_attention(
    indices,  # [T, TOP_K] int32
    q_nope, q_pe,  # [T, HEADS, CKV], [T, HEADS, KPE] bf16
    ckv, kpe,  # [pages, page_size, CKV], [pages, page_size, KPE] bf16, with any strides
    output, lse,  # [T, HEADS, CKV] bf16, [T, HEADS] fp32
    ckv_strides, kpe_strides, rows, page_size, log2_scale,
    HEADS: tl.constexpr, CKV: tl.constexpr, KPE: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """x = log2_scale (q_nope . ckv + q_pe . kpe); output = softmax(x) ckv and lse, both in base 2."""
    token = tl.program_id(0).to(tl.int64)
    heads = token * HEADS + tl.arange(0, HEADS)
    nope = tl.load(q_nope + heads[:, None] * CKV + tl.arange(0, CKV)[None, :])
    pe = tl.load(q_pe + heads[:, None] * KPE + tl.arange(0, KPE)[None, :])
    whole_row = tl.load(indices + token * TOP_K + tl.arange(0, TOP_K))
    end = tl.max(tl.where((whole_row >= 0) & (whole_row < rows), tl.arange(0, TOP_K) + 1, 0))

    most = tl.full([HEADS], -float("inf"), tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, CKV], tl.float32)
    for start in range(0, loop_bound(end), TILE):
        index = tl.load(indices + token * TOP_K + start + tl.arange(0, TILE)).to(tl.int64)
        valid = (index >= 0) & (index < rows)
        if tl.max(valid.to(tl.int32)) > 0:
            page, offset = index // page_size, index % page_size
            values = _gather(ckv, ckv_strides, page, offset, valid, CKV)
            positions = _gather(kpe, kpe_strides, page, offset, valid, KPE)
            x = dot(pe, tl.trans(positions), dot(nope, tl.trans(values))) * log2_scale
            x = tl.where(valid[None, :], x, -float("inf"))
            higher = tl.maximum(most, tl.max(x, 1))
            weights, kept = narrow(tl.exp2(x - higher[:, None]), tl.bfloat16), tl.exp2(most - higher)
            total = total * kept + tl.sum(weights.to(tl.float32), 1)
            sums = dot(weights, values, sums * kept[:, None])
            most = higher

    total = tl.where(end > 0, total, 1.0)
    store(output + heads[:, None] * CKV + tl.arange(0, CKV)[None, :], sums / total[:, None])
    tl.store(lse + heads, most + tl.log2(total))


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
    pages, page_size, _ = ckv.shape
    with torch.cuda.device_of(indices):
        sparse_attention[(len(indices),)](
            indices, q_nope, q_pe, ckv, kpe, output, lse,
            ckv.stride(), kpe.stride(), pages * page_size, page_size, log2_scale,
            HEADS, CKV_SIZE, KPE_SIZE, TOP_K, TILE=64, num_warps=8, num_stages=1,
        )  # fmt: skip
