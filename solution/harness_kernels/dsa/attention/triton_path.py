"""The portable path of sparse attention: each program takes a run of one token's indices.

The programs whose runs hold a valid index leave their sums in scratch memory, and the last to finish merges
them. If there is only one, it writes the output itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common import gpus
from ...common.counters import arrives_last, counters_on
from ...common.portable import dot, loop_bound, narrow, store
from ..sizes import CKV_SIZE, HEADS, KPE_SIZE, TOP_K

_MOST_RUNS = 16


@triton.jit
def _gather(cache, strides, page, offset, valid, SIZE: tl.constexpr):
    rows = page * strides[0] + offset * strides[1]
    channels = tl.arange(0, SIZE).to(tl.int64) * strides[2]
    return tl.load(cache + rows[:, None] + channels[None, :], valid[:, None], 0.0)


@triton.jit
def _merge(parts, part_lse, live, HEADS: tl.constexpr, CKV: tl.constexpr):
    """The output and lse of all runs that are `live`, from each one's own."""
    RUNS: tl.constexpr = live.shape[0]
    run, head, channel = tl.arange(0, RUNS), tl.arange(0, HEADS), tl.arange(0, CKV)
    each_lse = tl.load(part_lse + run[:, None] * HEADS + head[None, :], live[:, None], -float("inf"))
    most = tl.max(each_lse, 0)
    lse = most + tl.log2(tl.sum(tl.exp2(each_lse - most[None, :]), 0))
    bits, merged = tl.sum(live.to(tl.int32) << run), tl.zeros([HEADS, CKV], tl.float32)
    for i in tl.range(RUNS, loop_unroll_factor=4):
        wanted = tl.where((bits >> i & 1) != 0, True, False)
        share = tl.exp2(tl.load(part_lse + i * HEADS + head, wanted, -float("inf")) - lse)
        merged += share[:, None] * tl.load(
            parts + (i * HEADS + head[:, None]) * CKV + channel[None, :], wanted, 0.0
        )
    return merged, lse


@triton.jit
def sparse_attention(
    indices,  # [T, TOP_K] int32
    q_nope, q_pe,  # [T, HEADS, CKV], [T, HEADS, KPE] bf16
    ckv, kpe,  # [pages, PAGE, CKV], [pages, PAGE, KPE] bf16, with any strides
    output, lse,  # [T, HEADS, CKV] bf16, [T, HEADS] fp32
    parts, part_lse, counters,  # [T, RUNS, HEADS, CKV], [T, RUNS, HEADS] fp32, [T]; unused with one run
    ckv_strides, kpe_strides, rows, log2_scale,
    HEADS: tl.constexpr, CKV: tl.constexpr, KPE: tl.constexpr, TOP_K: tl.constexpr,
    PAGE: tl.constexpr, RUNS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """x = log2_scale (q_nope . ckv + q_pe . kpe); output = softmax(x) ckv and lse, both in base 2."""
    RUN: tl.constexpr = TOP_K // RUNS
    token, own = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, channel, run = tl.arange(0, HEADS), tl.arange(0, CKV)[None, :], tl.arange(0, RUNS)
    heads = token * HEADS + head
    whole_row = tl.load(indices + token * TOP_K + run[:, None] * RUN + tl.arange(0, RUN)[None, :])
    nope = tl.load(q_nope + heads[:, None] * CKV + channel)
    pe = tl.load(q_pe + heads[:, None] * KPE + tl.arange(0, KPE)[None, :])
    ends = tl.max(tl.where((whole_row >= 0) & (whole_row < rows), tl.arange(0, RUN)[None, :] + 1, 0), 1)
    end, live_runs = tl.sum(tl.where(run == own, ends, 0)), tl.sum((ends > 0).to(tl.int32))
    if (end == 0) & (own + live_runs > 0):  # of a row with only padding, the first program writes zeros
        return

    most = tl.full([HEADS], -float("inf"), tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, CKV], tl.float32)
    for start in range(0, loop_bound(end), TILE):
        index = tl.load(indices + token * TOP_K + own * RUN + start + tl.arange(0, TILE))
        valid = (index >= 0) & (index < rows)
        page, offset = (index // PAGE).to(tl.int64), (index % PAGE).to(tl.int64)
        values = _gather(ckv, ckv_strides, page, offset, valid, CKV)
        positions = _gather(kpe, kpe_strides, page, offset, valid, KPE)
        x = dot(pe, tl.trans(positions), dot(nope, tl.trans(values))) * log2_scale
        x = tl.where(valid[None, :], x, -float("inf"))
        higher = tl.maximum(most, tl.max(x, 1))
        level = tl.where(higher == -float("inf"), 0.0, higher)  # while all has been padding
        weights, kept = narrow(tl.exp2(x - level[:, None]), tl.bfloat16), tl.exp2(most - level)
        total = total * kept + tl.sum(weights.to(tl.float32), 1)
        sums = dot(weights, values, sums * kept[:, None])
        most = higher

    total = tl.where(end > 0, total, 1.0)
    sums, most = sums * (1 / total)[:, None], most + tl.log2(total)
    if RUNS == 1 or live_runs <= 1:
        store(output + heads[:, None] * CKV + channel, sums)
        tl.store(lse + heads, most)
    else:
        parts, part_lse = parts + token * (RUNS * HEADS * CKV), part_lse + token * (RUNS * HEADS)
        tl.store(parts + (own * HEADS + head[:, None]) * CKV + channel, sums)
        tl.store(part_lse + own * HEADS + head, most)
        if arrives_last(counters + token, live_runs):
            merged, merged_lse = _merge(parts, part_lse, ends > 0, HEADS, CKV)
            store(output + heads[:, None] * CKV + channel, merged)
            tl.store(lse + heads, merged_lse)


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
    (pages, page_size, _), tokens = ckv.shape, len(indices)
    runs = min(
        triton.next_power_of_2(triton.cdiv(gpus.gpu_of(indices.device).multiprocessors, tokens)), _MOST_RUNS
    )
    parts = lse.new_empty((tokens * (runs > 1), runs, HEADS, CKV_SIZE))
    with torch.cuda.device_of(indices):
        sparse_attention[tokens, runs](
            indices, q_nope, q_pe, ckv, kpe, output, lse,
            parts, lse.new_empty(parts.shape[:3]), counters_on(indices.device),
            ckv.stride(), kpe.stride(), pages * page_size, log2_scale,
            HEADS, CKV_SIZE, KPE_SIZE, TOP_K, max(page_size, 1), runs, TILE=64,
            num_warps=8, num_stages=2,  # with one stage, Triton keeps two copies of a tile in shared memory
        )  # fmt: skip
