"""The layer's causal convolution, fused with its SiLU and the q/k norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.indexing import find_sequence, find_slot, padded, strides_of, within
from ...common.portable import store


@triton.jit
def _load_inputs(x, X: tl.constexpr, history, HISTORY: tl.constexpr, at, wanted, known, KEPT: tl.constexpr):
    """Rows `at` of a sequence, where rows -KEPT to -1 are its history."""
    new = tl.load(x + at * X, mask=wanted & (at >= 0), other=0.0)
    old = tl.load(history + (at + KEPT) * HISTORY, mask=wanted & known & (at < 0), other=0.0)
    return tl.where(at >= 0, new, old)


@triton.jit(do_not_specialize=["total", "sequences", "tokens", "slot_count"])
def convolve_heads(
    x,                          # [total, >= C], channels adjacent
    out,                        # [total, C]
    weight,                     # [WIDTH, C]
    history,                    # [slot_count, WIDTH - 1, C]: the latest inputs, oldest first
    snapshots,                  # [>= sequences, >= tokens, WIDTH - 1, C] or None
    cu_seqlens,                 # [sequences + 1]; None: every sequence has `tokens` tokens
    read_slots, write_slots,    # [sequences]
    total, sequences, tokens, slot_count,
    X: tl.constexpr, WEIGHT: tl.constexpr, HISTORY: tl.constexpr, SNAPSHOT: tl.constexpr,   # strides
    TABLES: tl.constexpr, C: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    NORMALISED_HEADS: tl.constexpr, BLOCK: tl.constexpr, KEPT_BLOCK: tl.constexpr,
):  # fmt: skip
    """out[t] = silu(sum over j of weight[j] * x[t - (WIDTH - 1) + j]), for BLOCK tokens of D channels.

    The first NORMALISED_HEADS runs of D, the heads of q and k, are then scaled to unit length. A read slot
    outside the pool means an empty history in a packed batch, and padding, which writes nothing, in a
    rectangular one.
    """
    KEPT: tl.constexpr = WIDTH - 1
    RUNS: tl.constexpr = (C + D - 1) // D
    tile, head = tl.program_id(0).to(tl.int64) // RUNS, tl.program_id(0) % RUNS
    if cu_seqlens is None:
        sequence = tile // tl.cdiv(tokens, BLOCK)
        start, length = sequence * tokens, tokens
        first = tile % tl.cdiv(tokens, BLOCK) * BLOCK
    else:
        sequence, start, end, first = find_sequence(cu_seqlens, TABLES[0], sequences, total, tile, BLOCK, 1)
        length = tl.maximum(end - start, 0)
    read, known = find_slot(read_slots, sequence * TABLES[1], slot_count, sequence)
    write, keep = find_slot(write_slots, sequence * TABLES[2], slot_count, read)
    if cu_seqlens is None:
        keep &= known

    lanes = tl.arange(0, padded(D))[None, :]
    channels = (head * D + lanes).to(tl.int64)
    real = within(lanes, D) if C % D == 0 else within(lanes, D) & (channels < C)
    x += start * X + channels
    history += channels * HISTORY[2]
    past = history + read * HISTORY[0]
    t = (first + tl.arange(0, BLOCK))[:, None]
    inside = (t >= 0) & (t < length) & real
    # Loaded in the tile's shape, the weights need no trip through shared memory.
    weight += tl.broadcast_to(channels * WEIGHT[1], (BLOCK, padded(D)))
    mixed = tl.zeros((BLOCK, padded(D)), tl.float32)
    for j in tl.static_range(WIDTH):
        tap = _load_inputs(x, X, past, HISTORY[1], t - KEPT + j, inside, known, KEPT)
        mixed += tap.to(tl.float32) * tl.load(weight + j * WEIGHT[0], real, 0.0).to(tl.float32)
        if snapshots is not None and j > 0:
            place = sequence * SNAPSHOT[0] + t * SNAPSHOT[1] + (j - 1) * SNAPSHOT[2] + channels * SNAPSHOT[3]
            tl.store(snapshots + place, tap, mask=inside & known)
    mixed *= tl.sigmoid(mixed)
    if head < NORMALISED_HEADS:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + 1e-6)
    store(out + (start + t) * C + channels, mixed, mask=inside)

    # BLOCK covers the history, so only a sequence's first tile reads it. That tile also replaces it.
    if first == 0:
        rows = tl.arange(0, KEPT_BLOCK)[:, None].to(tl.int64)
        held = (rows < KEPT) & real
        latest = _load_inputs(x, X, past, HISTORY[1], length - KEPT + rows, held, known, KEPT)
        tl.debug_barrier()
        tl.store(history + write * HISTORY[0] + rows * HISTORY[1], latest, mask=held & keep)


def convolve(
    x: Tensor,
    weight: Tensor,
    history: Tensor,
    snapshots: Tensor | None,
    cu_seqlens: Tensor | None,
    read_slots: Tensor,
    write_slots: Tensor,
    head_size: int,
    normalised_heads: int,
) -> Tensor:
    """Convolve the first C columns of x [total, >= C], and move each sequence's history on."""
    total, sequences, (width, channels) = len(x), len(read_slots), weight.shape
    out = x.new_empty(total, channels)
    if sequences == 0:
        return out
    tokens = total // sequences
    kept_block = triton.next_power_of_2(width - 1)
    if cu_seqlens is None:
        block = max(kept_block, min(16, triton.next_power_of_2(tokens)))
        tiles = sequences * triton.cdiv(tokens, block)
    else:
        block = max(kept_block, 16)
        tiles = total // block + sequences
    with torch.cuda.device_of(x):
        convolve_heads[(tiles * triton.cdiv(channels, head_size),)](
            x, out, weight, history, snapshots, cu_seqlens, read_slots, write_slots,
            total, sequences, tokens, len(history),
            x.stride(0), weight.stride(), history.stride(), strides_of(snapshots, 4),
            strides_of(cu_seqlens, 1) + read_slots.stride() + write_slots.stride(),
            channels, head_size, width, normalised_heads, block, kept_block,
            num_warps=min(4, max(1, block * padded(head_size) // 256)),
        )  # fmt: skip
    return out
