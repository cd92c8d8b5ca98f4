"""Sparse attention: a plain kernel to build on.

One program takes a whole token. A fast one splits each token's keys among several, and merges them.
"""

import math

import torch
import triton
import triton.language as tl

KEYS = 32  # in each tile
WARPS = 8


@triton.jit
def attend(
    q_nope, q_pe, ckv, kpe, indices, scale, output, lse,
    H: tl.constexpr, D: tl.constexpr, P: tl.constexpr, TOPK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Softmax in base 2, a tile at a time. All heads share the keys, and `ckv` is also the value.

    x      = scale * (q_nope @ ckv.T + q_pe @ kpe.T)
    output = exp2(x) @ ckv / sum(exp2(x))
    lse    = log2(sum(exp2(x)))
    """
    token = tl.program_id(0).to(tl.int64)
    heads, d, p = token * H + tl.arange(0, H), tl.arange(0, D)[None, :], tl.arange(0, P)[None, :]
    query, position = tl.load(q_nope + heads[:, None] * D + d), tl.load(q_pe + heads[:, None] * P + p)

    top = tl.full([H], -1e30, tl.float32)  # finite, since -inf minus -inf is NaN
    total, result = tl.zeros([H], tl.float32), tl.zeros([H, D], tl.float32)
    for first in range(0, TOPK, KEYS):
        rows = tl.load(indices + token * TOPK + first + tl.arange(0, KEYS)).to(tl.int64)
        if tl.max(rows) >= 0:  # -1 is padding, and may stand anywhere
            values = tl.load(ckv + rows[:, None] * D + d, mask=rows[:, None] >= 0, other=0.0)
            positions = tl.load(kpe + rows[:, None] * P + p, mask=rows[:, None] >= 0, other=0.0)
            x = scale * (tl.dot(query, tl.trans(values)) + tl.dot(position, tl.trans(positions)))
            x = tl.where(rows[None, :] >= 0, x, -float("inf"))
            new_top = tl.maximum(top, tl.max(x, axis=1))
            weights, kept = tl.exp2(x - new_top[:, None]), tl.exp2(top - new_top)
            total = kept * total + tl.sum(weights, axis=1)
            result = kept[:, None] * result + tl.dot(weights.to(tl.bfloat16), values)
            top = new_top
    tl.store(output + heads[:, None] * D + d, result / tl.maximum(total, 1e-30)[:, None])
    tl.store(lse + heads, top + tl.log2(total))  # a token with no keys gets zeros and -inf


def run(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    tokens, heads, size = q_nope.shape
    output = torch.empty_like(q_nope)
    lse = torch.empty(tokens, heads, dtype=torch.float32, device=q_nope.device)
    attend[(tokens,)](
        q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale / math.log(2), output, lse,
        heads, size, q_pe.shape[2], sparse_indices.shape[1], KEYS, num_warps=WARPS, num_stages=1,
    )  # fmt: skip
    return output, lse
