"""The token-by-token kernel behind decode, pooled decode and multi-token verification."""

from collections import namedtuple
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.indexing import find_slot, padded, tile_offsets, within
from ...common.portable import store
from ..gates import log_decay, write_strength
from ..tiling import Tiling, choose_tiling

MOST_TOKENS_AHEAD = 4


class Operands(NamedTuple):
    q: Tensor  # [B, T, HK, K]
    k: Tensor  # [B, T, HK, K]
    v: Tensor  # [B, T, HV, V]
    out: Tensor  # [B, T, HV, V]
    a: Tensor  # [B, T, HV]
    b: Tensor  # [B, T, HV]
    A_log: Tensor  # [HV]
    dt_bias: Tensor  # [HV]


class Pool(NamedTuple):
    source: Tensor | None  # [slot_count, HV, V, K]; None: start from zero
    target: Tensor | None  # [slot_count, HV, V, K]; None: keep nothing
    read_slots: Tensor | None  # [B]; None: the request's own row
    write_slots: Tensor | None  # [B]; None: the slot it read
    snapshots: Tensor | None  # [snapshot_count, >= T, HV, V, K]
    snapshot_slots: Tensor | None  # [B, T]; None: the request's own row
    last_kept: Tensor | None  # [B]: no later token's state is written; None: as Sizes.KEPT says


# As constants, strides fold into the addresses, and the compiler sees which loads can be wide.
Strides = namedtuple("Strides", Operands._fields + Pool._fields)  # type: ignore[misc]


class Sizes(NamedTuple):
    T: int  # tokens
    KEPT: int  # tokens after which the state goes to `target`
    HK: int  # key heads
    HV: int  # value heads
    K: int
    V: int


class Plan(NamedTuple):
    """A `Tiling`, worked out for one call."""

    rows: int
    width: int
    abreast: int  # rows that a program's threads span
    vector: int  # columns in one load
    ahead: int  # tokens fetched at a time
    early_output: bool
    narrow_offsets: bool


@triton.jit
def _dot(left, right):
    """Along the key axis, which is split in two. A thread sums its own pieces before lanes are combined."""
    return tl.sum(tl.sum(left * right, 2, keep_dims=True), 3, keep_dims=True)


@triton.jit(do_not_specialize=["slot_count", "snapshot_count"])
def advance_states(
    operands, pool, scale, slot_count, snapshot_count,
    STRIDES: tl.constexpr, SIZES: tl.constexpr, PLAN: tl.constexpr, NORMALISE: tl.constexpr,
    MOST_BETA: tl.constexpr,
):  # fmt: skip
    """Advance every request by T tokens. For each:

        S   = exp(log_decay) * S
        S   = S + beta * outer(v - S @ k, k)    -> snapshots
        out = scale * S @ q

    Rows of S are independent, so a program keeps ROWS rows of one head in registers, in fp32. Its threads
    span ABREAST rows of WIDTH columns, VECTOR columns each, and the tile is shaped [ABREAST, ROWS / ABREAST,
    K / WIDTH, WIDTH] so that the middle axes stay within a thread: the narrower the width, the fewer
    shuffles a dot product takes. A request whose read slot is outside the pool is padding: it gets a zero
    output and writes no state.
    """
    q, k, v, out, a, b, A_log, dt_bias = operands
    source, target, read_slots, write_slots, snapshots, snapshot_slots, last_kept = pool
    HV: tl.constexpr = SIZES.HV
    K: tl.constexpr = padded(SIZES.K)
    V: tl.constexpr = SIZES.V
    ROWS: tl.constexpr = PLAN.rows
    WIDTH: tl.constexpr = PLAN.width
    ABREAST: tl.constexpr = PLAN.abreast
    VECTOR: tl.constexpr = PLAN.vector
    AHEAD: tl.constexpr = PLAN.ahead
    INDEX: tl.constexpr = tl.int32 if PLAN.narrow_offsets else tl.int64

    program = tl.program_id(0).to(tl.uint32)
    head = (program // (V // ROWS) % HV).to(INDEX)
    key_head = (program // (V // ROWS) % HV // (HV // SIZES.HK)).to(INDEX)
    request = (program // (V // ROWS * HV)).to(INDEX)
    top = (program % (V // ROWS) * ROWS).to(INDEX)
    abreast = tl.arange(0, ABREAST)[:, None, None, None]
    rows = abreast + ABREAST * tl.arange(0, ROWS // ABREAST)[None, :, None, None]
    # Loading q and k once per row of lanes, in vectors as long as the state's, gives them the state's
    # layout. Otherwise the compiler moves the state into theirs, through shared memory.
    piece = tl.max_contiguous(tl.arange(0, WIDTH), VECTOR)[None, None, None, :]
    columns = 0 * abreast + WIDTH * tl.arange(0, K // WIDTH)[None, None, :, None] + piece
    real = within(columns, SIZES.K)

    read, live = find_slot(read_slots, request * STRIDES.read_slots[0], slot_count, request)
    write, keep = find_slot(write_slots, request * STRIDES.write_slots[0], slot_count, read)
    if source is None:
        state = tl.zeros((ABREAST, ROWS // ABREAST, K // WIDTH, WIDTH), tl.float32)
    else:
        source += read * STRIDES.source[0] + head * STRIDES.source[1] + top * STRIDES.source[2]
        source += tile_offsets(rows, STRIDES.source[2]) + tile_offsets(columns, STRIDES.source[3])
        state = tl.load(source, live & real, 0.0).to(tl.float32)
    if target is not None:
        target += write * STRIDES.target[0] + head * STRIDES.target[1] + top * STRIDES.target[2]
        target += tile_offsets(rows, STRIDES.target[2]) + tile_offsets(columns, STRIDES.target[3])
    if last_kept is not None:
        last = tl.minimum(tl.load(last_kept + request * STRIDES.last_kept[0]), SIZES.T - 1)
        if target is not None:
            store(target, state, live & keep & (last < 0) & real)
    if snapshots is not None:
        snapshots += head * STRIDES.snapshots[2] + top * STRIDES.snapshots[3]
        snapshots += tile_offsets(rows, STRIDES.snapshots[3]) + tile_offsets(columns, STRIDES.snapshots[4])
    q += request * STRIDES.q[0] + key_head * STRIDES.q[2]
    q += tile_offsets(columns, STRIDES.q[3])
    k += request * STRIDES.k[0] + key_head * STRIDES.k[2]
    k += tile_offsets(columns, STRIDES.k[3])
    v += request * STRIDES.v[0] + head * STRIDES.v[2] + top * STRIDES.v[3]
    v += tile_offsets(rows, STRIDES.v[3])
    out += request * STRIDES.out[0] + head * STRIDES.out[2] + top * STRIDES.out[3]
    out += tile_offsets(rows, STRIDES.out[3])
    a += request * STRIDES.a[0] + head * STRIDES.a[2]
    b += request * STRIDES.b[0] + head * STRIDES.b[2]
    head_A_log = tl.load(A_log + head * STRIDES.A_log[0])
    head_dt_bias = tl.load(dt_bias + head * STRIDES.dt_bias[0])

    for first in range(0, SIZES.T, AHEAD):
        # The compiler cannot move a load above a store, so AHEAD tokens are fetched before any is used.
        tokens = ()
        for i in tl.static_range(AHEAD):
            t = tl.cast(first + i, INDEX)
            tokens += ((  # type: ignore[assignment]
                tl.load(q + t * STRIDES.q[1], real, 0.0), tl.load(k + t * STRIDES.k[1], real, 0.0),
                tl.load(v + t * STRIDES.v[1]), tl.load(a + t * STRIDES.a[1]), tl.load(b + t * STRIDES.b[1]),
            ),)  # fmt: skip
        tl.debug_barrier()  # Nor can it move one below a barrier.
        for i in tl.static_range(AHEAD):
            t = tl.cast(first + i, INDEX)
            query, key = tokens[i][0].to(tl.float32), tokens[i][1].to(tl.float32)  # type: ignore[var-annotated]
            alpha = tl.exp(log_decay(tokens[i][3], head_A_log, head_dt_bias))
            beta = MOST_BETA * write_strength(tokens[i][4])
            key_scale = tl.rsqrt(_dot(key, key) + 1e-6) if NORMALISE else 1.0
            query_scale = scale * tl.rsqrt(_dot(query, query) + 1e-6) if NORMALISE else scale

            error = tokens[i][2].to(tl.float32) - _dot(state, key) * (alpha * key_scale)
            change = error * (beta * key_scale)
            if PLAN.early_output:
                result = _dot(state, query) * alpha + change * _dot(key, query)
                store(out + t * STRIDES.out[1], tl.where(live, result * query_scale, 0.0))
            state = state * alpha + change * key
            if snapshots is not None:
                entry = request * STRIDES.snapshot_slots[0] + t * STRIDES.snapshot_slots[1]
                row, fits = find_slot(snapshot_slots, entry, snapshot_count, request)
                offset = row * STRIDES.snapshots[0] + t * STRIDES.snapshots[1]
                if last_kept is not None:
                    fits &= t <= last
                store(snapshots + offset, state, live & fits & real)
            if target is not None and last_kept is not None:
                store(target, state, live & keep & (t == last) & real)
            elif target is not None and i == (SIZES.KEPT - 1) % AHEAD:
                store(target, state, live & keep & (t == SIZES.KEPT - 1) & real)
            if not PLAN.early_output:
                store(out + t * STRIDES.out[1], tl.where(live, _dot(state, query) * query_scale, 0.0))


def advance(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float,
    out: Tensor,
    source: Tensor | None,
    target: Tensor | None,
    read_slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    snapshots: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    normalise: bool = False,
    tiling: Tiling | None = None,
    *,
    kept: int = 0,
    last_kept: Tensor | None = None,
    most_beta: float = 1.0,
) -> None:
    """Launch `advance_states` once. Arguments may have any strides; callers check everything else.

    `target` gets the state after token `last_kept` [B], or else after `kept` tokens, or else after all.
    """
    batch, tokens, value_heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    if batch == 0 or tokens == 0:
        return
    state_bytes = 4 if source is None else source.element_size()
    tiling = tiling or choose_tiling(v, key_size, state_bytes, snapshots is not None)
    vector = 16 // state_bytes
    abreast = min(tiling.rows, 32 * tiling.warps * vector // tiling.width)
    ahead = max(n for n in range(1, MOST_TOKENS_AHEAD + 1) if tokens % n == 0)
    operands = Operands(q, k, v, out, a, b, A_log, dt_bias)
    pool = Pool(source, target, read_slots, write_slots, snapshots, snapshot_slots, last_kept)
    tensors = operands + pool
    narrow = tiling.narrow_offsets and all(x is None or x.untyped_storage().nbytes() < 2**31 for x in tensors)
    with torch.cuda.device_of(v):
        advance_states[(batch * value_heads * (value_size // tiling.rows),)](
            operands, pool, float(scale),
            0 if source is None else source.shape[0], 0 if snapshots is None else snapshots.shape[0],
            Strides._make([(0, 0) if x is None else x.stride() for x in tensors]),
            Sizes(tokens, kept or tokens, key_heads, value_heads, key_size, value_size),
            Plan(tiling.rows, tiling.width, abreast, vector, ahead, tiling.early_output, narrow),
            normalise, most_beta, num_warps=tiling.warps, num_stages=1, maxnreg=tiling.registers,
        )  # fmt: skip
