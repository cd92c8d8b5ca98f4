"""What a library of grouped products needs around it to be a whole MoE, with a program to each token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Buffers(NamedTuple):
    """Values are [slabs, rows, channels], and their scales [slabs, blocks, rows]."""

    x: Tensor
    x_scale: Tensor
    both: Tensor  # the up projection and the gate
    inner: Tensor
    inner_scale: Tensor
    shares: Tensor
    counts: Tensor  # of each local expert
    starts: Tensor  # each local expert's first place
    order: Tensor | None = None  # if given, a place gets its choice's number, not a copy of the token


def allocate(w2: Tensor, slabs: int, rows: int, starts: list[int]) -> Buffers:
    _, hidden, inner = w2.shape

    def quantised(width: int) -> tuple[Tensor, Tensor]:
        return w2.new_zeros(slabs, rows, width), w2.new_ones((slabs, width // 128, rows), dtype=torch.float32)

    both, shares = (w2.new_empty((slabs, rows, width), dtype=torch.bfloat16) for width in (2 * inner, hidden))
    places = w2.new_tensor(starts, dtype=torch.int32)
    return Buffers(*quantised(hidden), both, *quantised(inner), shares, torch.zeros_like(places), places)


@triton.jit
def _put(values, scales, row, slab, data, units, BLOCKS: tl.constexpr):
    """Write a row of e4m3 `data`, [blocks, 128], with its scales."""
    block = tl.arange(0, data.shape[0])
    tl.store(
        values + (row * BLOCKS + block[:, None]) * 128 + tl.arange(0, 128), data, block[:, None] < BLOCKS
    )
    tl.store(scales + (row - row % slab) * BLOCKS + block * slab + row % slab, units, block < BLOCKS)


@triton.jit
def _pick(rows, rank):
    return tl.sum(tl.where(tl.arange(0, 8) == rank, rows, 0)).to(tl.int64)


@triton.jit(do_not_specialize=["first_expert", "slab"])
def _dispatch(
    chosen, x, x_scale, copies, copy_scales, counts, starts, order, rows, first_expert, slab,
    LOCAL: tl.constexpr, BLOCKS: tl.constexpr, BLOCKS_UP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    choice = token * 8 + tl.arange(0, 8)
    expert = tl.load(chosen + choice) - first_expert
    local = (expert >= 0) & (expert < LOCAL)
    places = tl.load(starts + expert, local) + tl.atomic_add(counts + expert, 1, local, sem="relaxed")
    own = tl.where(local, places if order is None else choice, -1)
    tl.store(rows + choice, own)
    if order is not None:
        tl.store(order + places, choice, local)
    elif tl.max(own) >= 0:
        block = tl.minimum(tl.arange(0, BLOCKS_UP), BLOCKS - 1)
        data = tl.load(x + (token * BLOCKS + block[:, None]) * 128 + tl.arange(0, 128))
        units = tl.load(x_scale + block * tl.num_programs(0) + token)
        for rank in range(8):
            row = _pick(own, rank)
            if row >= 0:
                _put(copies, copy_scales, row, slab, data, units, BLOCKS)


@triton.jit(do_not_specialize=["slab"])
def _activate(rows, both, inner, inner_scale, slab, BLOCKS: tl.constexpr):
    own = tl.load(rows + tl.program_id(0) * 8 + tl.arange(0, 8))
    for rank in range(8):
        row = _pick(own, rank)
        if row >= 0:
            ups = both + (2 * row * BLOCKS + tl.arange(0, BLOCKS)[:, None]) * 128 + tl.arange(0, 128)
            up, gate = tl.load(ups).to(tl.float32), tl.load(ups + BLOCKS * 128).to(tl.float32)
            mixed = up * gate / (1 + tl.exp(-gate))
            units = tl.max(tl.abs(mixed), 1) / 448 + 1e-30
            _put(inner, inner_scale, row, slab, (mixed / units[:, None]).to(tl.float8e4nv), units, BLOCKS)


@triton.jit
def _combine(rows, weights, shares, output, HIDDEN: tl.constexpr, HIDDEN_UP: tl.constexpr):
    token, channel = tl.program_id(0), tl.arange(0, HIDDEN_UP)
    own, total = tl.load(rows + token * 8 + tl.arange(0, 8)), tl.zeros([HIDDEN_UP], tl.float32)
    for rank in range(8):
        row = _pick(own, rank)
        if row >= 0:
            total += tl.load(weights + token * 8 + rank) * tl.load(
                shares + row * HIDDEN + channel, channel < HIDDEN
            )
    tl.store(output + token * HIDDEN + channel, total, channel < HIDDEN)


def dispatch(chosen: Tensor, first_expert: int, x: Tensor, x_scale: Tensor, b: Buffers) -> Tensor:
    """Give each local choice a place. Returns [tokens, 8]: each choice's row in the buffers, or -1."""
    rows, blocks = torch.empty_like(chosen), len(x_scale)
    _dispatch[(len(x),)](
        chosen, x, x_scale, b.x, b.x_scale, b.counts.zero_(), b.starts, b.order, rows, first_expert,
        b.x.shape[1], len(b.counts), blocks, triton.next_power_of_2(blocks),
    )  # fmt: skip
    return rows


def activate(rows: Tensor, b: Buffers) -> None:
    _activate[(len(rows),)](rows, b.both, b.inner, b.inner_scale, b.inner.shape[1], b.inner_scale.shape[1])


def combine(rows: Tensor, weights: Tensor, b: Buffers, output: Tensor) -> None:
    hidden = output.shape[1]
    _combine[(len(rows),)](
        rows, weights, b.shares, output, hidden, triton.next_power_of_2(hidden), num_warps=8
    )
