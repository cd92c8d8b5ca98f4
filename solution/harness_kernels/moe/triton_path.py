"""The portable path of the MoE, in four launches: route, the two products, and the sum over experts.

A choice is numbered token * TOP_K + rank. Each local expert lists the choices that fell on it, and the
products work through those lists in tiles. What they write is indexed by choice, so the lists' order,
which varies from call to call, does not reach the result.
"""

import torch
import triton
import triton.language as tl

from ..common.portable import store
from .job import BLOCK, FP8_MAX, Job

_BLOCK = tl.constexpr(BLOCK)
_FP8_MAX = tl.constexpr(FP8_MAX)
_GONE = tl.constexpr(-(2**31))
_ROUTED_VALUES = 2048  # by one program


@triton.jit
def _ordered(x):
    """Integers above _GONE, in the order of the floats. Even among NaNs, no expert is then chosen twice."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _first_largest(keys, index, axis: tl.constexpr):
    """A mask of the largest key along `axis`; of equal ones, that with the lowest index."""
    largest = keys == tl.max(keys, axis, keep_dims=True)
    return index == tl.min(tl.where(largest, index, 2**30), axis, keep_dims=True)


@triton.jit(do_not_specialize=["tokens", "first_expert"])
def route(
    logits, bias,  # [T, GROUPS * GROUP], [GROUPS * GROUP]
    counts, lists,  # [LOCAL] int32, zero on entry; [LOCAL, T] int32
    weights, is_local,  # [T, TOP_K] fp32, int32
    tokens, first_expert, factor,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, KEPT: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr,
    TOKENS: tl.constexpr, GROUPS_UP: tl.constexpr, GROUP_UP: tl.constexpr, TOP_K_UP: tl.constexpr,
):  # fmt: skip
    """Choose experts for TOKENS tokens. Names that end in _UP are rounded up to a power of two."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    group, member = tl.arange(0, GROUPS_UP)[None, :, None], tl.arange(0, GROUP_UP)[None, None, :]
    expert, real = group * GROUP + member, (group < GROUPS) & (member < GROUP)
    row = tl.minimum(token, tokens - 1).to(tl.int64)[:, None, None] * (GROUPS * GROUP)
    s = tl.div_rn(1.0, 1.0 + tl.exp(-tl.load(logits + row + expert, real, 0.0).to(tl.float32)))
    z = s + tl.load(bias + expert, real, 0.0).to(tl.float32)
    keys = tl.where(real, _ordered(z), _GONE)

    best = _first_largest(keys, member, 2)
    second = _first_largest(tl.where(best, _GONE, keys), member, 2)
    scores = _ordered(tl.sum(tl.where(best | second, z, 0.0), 2, keep_dims=True))
    scores = tl.where(group < GROUPS, scores, _GONE)
    for _ in range(KEPT):
        scores = tl.where(_first_largest(scores, group, 1), _GONE, scores)
    keys = tl.where(scores == _GONE, keys, _GONE).reshape(TOKENS, GROUPS_UP * GROUP_UP)

    s, place = s.reshape(keys.shape), tl.arange(0, GROUPS_UP * GROUP_UP)[None, :]
    rank = tl.arange(0, TOP_K_UP)[None, :]
    chosen, chosen_s = tl.zeros([TOKENS, TOP_K_UP], tl.int32), tl.zeros([TOKENS, TOP_K_UP], tl.float32)
    for turn in range(TOP_K):
        taken = _first_largest(keys, place, 1)
        keys = tl.where(taken, _GONE, keys)
        chosen = tl.where(rank == turn, tl.sum(tl.where(taken, place, 0), 1, keep_dims=True), chosen)
        chosen_s = tl.where(rank == turn, tl.sum(tl.where(taken, s, 0.0), 1, keep_dims=True), chosen_s)

    local = chosen // GROUP_UP * GROUP + chosen % GROUP_UP - first_expert
    choice, live = token[:, None] * TOP_K + rank, (token[:, None] < tokens) & (rank < TOP_K)
    here = live & (local >= 0) & (local < LOCAL)
    tl.store(weights + choice, chosen_s / (tl.sum(chosen_s, 1, keep_dims=True) + 1e-20) * factor, live)
    tl.store(is_local + choice, here.to(tl.int32), live)
    position = tl.atomic_add(counts + local, 1, here, sem="relaxed")
    tl.store(lists + local.to(tl.int64) * tokens + position, choice, here)


@triton.jit
def _find_tile(counts, tile, LOCAL: tl.constexpr, LOCAL_UP: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its start in that expert's list, and the list's length: 0 for a spare tile."""
    each = tl.arange(0, LOCAL_UP)
    loads = tl.load(counts + each, each < LOCAL, 0)
    tiles = (loads + ROWS - 1) // ROWS
    expert = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32))
    start = (tile - tl.sum(tl.where(each < expert, tiles, 0))) * ROWS
    return expert.to(tl.int64), start, tl.sum(tl.where(each == expert, loads, 0))


@triton.jit(do_not_specialize=["tokens"])
def project_up(
    x, x_scale,  # [T, H] e4m3, [H / 128, T]
    w1, w1_scale,  # [LOCAL, 2 I, H] e4m3, [LOCAL, 2 I / 128, H / 128]
    counts, lists,
    inner, inner_scale,  # [T * TOP_K, I] e4m3, [T * TOP_K, I / 128]
    tokens,
    H: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr, LOCAL_UP: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """inner = up * silu(gate), for ROWS choices and one block of channels, with a scale to each choice."""
    BLOCKS: tl.constexpr = INNER // _BLOCK
    STEPS: tl.constexpr = H // _BLOCK
    block = tl.program_id(0) % BLOCKS
    expert, start, load = _find_tile(counts, tl.program_id(0) // BLOCKS, LOCAL, LOCAL_UP, ROWS)
    if load > 0:
        position, within = start + tl.arange(0, ROWS), tl.arange(0, _BLOCK)
        choice = tl.load(lists + expert * tokens + tl.minimum(position, load - 1)).to(tl.int64)
        token, channel = choice // TOP_K, block * _BLOCK + within
        values = x + token[None, :] * H + within[:, None]
        weights = w1 + (expert * 2 * INNER + channel[:, None]) * H + within[None, :]
        value_scales, weight_scales = x_scale + token, w1_scale + (expert * 2 * BLOCKS + block) * STEPS
        up, gate = tl.zeros([_BLOCK, ROWS], tl.float32), tl.zeros([_BLOCK, ROWS], tl.float32)
        for step in range(STEPS):
            part, scale = tl.load(values + step * _BLOCK), tl.load(value_scales)[None, :]
            up += tl.dot(tl.load(weights + step * _BLOCK), part) * (scale * tl.load(weight_scales + step))
            scale *= tl.load(weight_scales + BLOCKS * STEPS + step)
            gate += tl.dot(tl.load(weights + INNER * H + step * _BLOCK), part) * scale
            value_scales += tokens
        mixed = up * (gate * tl.sigmoid(tl.maximum(gate, -88.0)))
        unit = tl.maximum(tl.max(tl.abs(mixed), 0), 1e-30) / _FP8_MAX
        rounded, live = (mixed / unit[None, :]).to(tl.float8e4nv), position < load
        tl.store(inner + choice[None, :] * INNER + channel[:, None], rounded, live[None, :])
        tl.store(inner_scale + choice * BLOCKS + block, unit, live)


@triton.jit(do_not_specialize=["tokens"])
def project_down(
    inner, inner_scale,
    w2, w2_scale,  # [LOCAL, H, I] e4m3, [LOCAL, H / 128, I / 128]
    counts, lists, weights,
    shares,  # [T * TOP_K, H] bf16
    tokens,
    H: tl.constexpr, INNER: tl.constexpr, LOCAL: tl.constexpr, LOCAL_UP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """shares = weight * w2 inner, for ROWS choices and one block of channels."""
    BLOCKS: tl.constexpr = H // _BLOCK
    STEPS: tl.constexpr = INNER // _BLOCK
    block = tl.program_id(0) % BLOCKS
    expert, start, load = _find_tile(counts, tl.program_id(0) // BLOCKS, LOCAL, LOCAL_UP, ROWS)
    if load > 0:
        position, within = start + tl.arange(0, ROWS), tl.arange(0, _BLOCK)
        choice = tl.load(lists + expert * tokens + tl.minimum(position, load - 1)).to(tl.int64)
        channel = block * _BLOCK + within
        values = inner + choice[None, :] * INNER + within[:, None]
        rows = w2 + (expert * H + channel[:, None]) * INNER + within[None, :]
        row_scales = w2_scale + (expert * BLOCKS + block) * STEPS
        total = tl.zeros([_BLOCK, ROWS], tl.float32)
        for step in range(STEPS):
            scale = tl.load(inner_scale + choice * STEPS + step) * tl.load(row_scales + step)
            total += tl.dot(tl.load(rows + step * _BLOCK), tl.load(values + step * _BLOCK)) * scale[None, :]
        total *= tl.load(weights + choice)[None, :]
        store(shares + choice[None, :] * H + channel[:, None], total, (position < load)[None, :])


@triton.jit
def add_shares(
    shares,
    is_local,
    output,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_UP: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One token's output: the sum of its local experts' shares, or zeros."""
    token, rank = tl.program_id(0).to(tl.int64), tl.arange(0, TOP_K_UP)[:, None]
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    choice = token * TOP_K + rank
    wanted = (tl.load(is_local + choice, rank < TOP_K, 0) != 0) & (channel < H)[None, :]
    total = tl.sum(tl.load(shares + choice * H + channel[None, :], wanted, 0.0).to(tl.float32), 0)
    store(output + token * H + channel, total, channel < H)


def launch(job: Job) -> None:
    hidden, intermediate, experts, local, groups, kept, top_k = job.sizes
    tokens, up, new = job.tokens, triton.next_power_of_2, job.w1_scale.new_empty
    choices, group = tokens * top_k, experts // groups
    counts, lists = job.w1_scale.new_zeros(local, dtype=torch.int32), new((local, tokens), dtype=torch.int32)
    weights, is_local = new(choices), new(choices, dtype=torch.int32)
    inner, inner_scale = job.x.new_empty((choices, intermediate)), new((choices, intermediate // BLOCK))
    shares = job.output.new_empty((choices, hidden))

    routed = max(1, _ROUTED_VALUES // (up(groups) * up(group)))
    rows = 16 if choices <= 8 * experts else 64  # of a tile, by the load that even routing gives an expert
    tiles = job.most_pairs // rows + min(local, job.most_pairs)
    width = min(up(hidden), max(BLOCK, 8192 // up(top_k)))
    with torch.cuda.device_of(job.x):
        route[(triton.cdiv(tokens, routed),)](
            job.logits, job.bias, counts, lists, weights, is_local, tokens, job.first_expert, job.factor,
            groups, group, kept, top_k, local, routed, up(groups), up(group), up(top_k),
        )  # fmt: skip
        project_up[(tiles * (intermediate // BLOCK),)](
            job.x, job.x_scale, job.w1, job.w1_scale, counts, lists, inner, inner_scale, tokens,
            hidden, intermediate, top_k, local, up(local), rows, num_warps=8,
        )  # fmt: skip
        project_down[(tiles * (hidden // BLOCK),)](
            inner, inner_scale, job.w2, job.w2_scale, counts, lists, weights, shares, tokens,
            hidden, intermediate, local, up(local), rows, num_warps=8,
        )  # fmt: skip
        add_shares[(tokens, triton.cdiv(hidden, width))](
            shares, is_local, job.output, hidden, top_k, up(top_k), width
        )
