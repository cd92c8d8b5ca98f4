"""The token-by-token kernel behind decode, pooled decode and multi-token verification."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.indexing import find_slot, strides_of, tile_offsets
from .gates import log_decay, write_strength
from .tiling import Tiling, choose_tiling

MOST_TOKENS_AHEAD = 4


@triton.jit
def _dot(left, right):
    """Along the key axis, which is split in two. A thread sums its own pieces before lanes are combined."""
    return tl.sum(tl.sum(left * right, 2, keep_dims=True), 3, keep_dims=True)


@triton.jit(do_not_specialize=["slot_count", "snapshot_count"])
def advance_states(
    q, k,                      # [B, T, HK, K]
    v, out,                    # [B, T, HV, V]
    a, b,                      # [B, T, HV]
    A_log, dt_bias,            # [HV]
    source, target,            # [slot_count, HV, V, K]; None: start from zero, keep nothing
    read_slots, write_slots,   # [B]; None: the request's own row, the slot it read
    snapshots,                 # [snapshot_count, >= T, HV, V, K] or None
    snapshot_slots,            # [B, T]; None: the request's own row
    scale, slot_count, snapshot_count,
    # Strides. As constants they fold into the addresses, and the compiler sees which loads can be wide.
    Q: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, OUT: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, HEADWISE: tl.constexpr, SLOTS: tl.constexpr,
    SOURCE: tl.constexpr, TARGET: tl.constexpr, SNAPSHOT: tl.constexpr,
    T: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    NORMALISE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ABREAST: tl.constexpr,
    VECTOR: tl.constexpr, AHEAD: tl.constexpr, EARLY_OUTPUT: tl.constexpr, INDEX: tl.constexpr,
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
    program = tl.program_id(0).to(tl.uint32)
    head = (program // (V // ROWS) % HV).to(INDEX)
    key_head = (program // (V // ROWS) % HV // (HV // HK)).to(INDEX)
    request = (program // (V // ROWS * HV)).to(INDEX)
    top = (program % (V // ROWS) * ROWS).to(INDEX)
    abreast = tl.arange(0, ABREAST)[:, None, None, None]
    rows = abreast + ABREAST * tl.arange(0, ROWS // ABREAST)[None, :, None, None]
    # Loading q and k once per row of lanes, in vectors as long as the state's, gives them the state's
    # layout. Otherwise the compiler moves the state into theirs, through shared memory.
    piece = tl.max_contiguous(tl.arange(0, WIDTH), VECTOR)[None, None, None, :]
    columns = 0 * abreast + WIDTH * tl.arange(0, K // WIDTH)[None, None, :, None] + piece

    read, live = find_slot(read_slots, request * SLOTS[0], slot_count, request)
    write, keep = find_slot(write_slots, request * SLOTS[1], slot_count, read)
    if source is None:
        state = tl.zeros((ABREAST, ROWS // ABREAST, K // WIDTH, WIDTH), tl.float32)
    else:
        source += read * SOURCE[0] + head * SOURCE[1] + top * SOURCE[2]
        source += tile_offsets(rows, SOURCE[2]) + tile_offsets(columns, SOURCE[3])
        state = tl.load(source, mask=live).to(tl.float32)
    if target is not None:
        target += write * TARGET[0] + head * TARGET[1] + top * TARGET[2]
        target += tile_offsets(rows, TARGET[2]) + tile_offsets(columns, TARGET[3])
    if snapshots is not None:
        snapshots += head * SNAPSHOT[2] + top * SNAPSHOT[3]
        snapshots += tile_offsets(rows, SNAPSHOT[3]) + tile_offsets(columns, SNAPSHOT[4])
    q = q + (request * Q[0] + key_head * Q[2]) + tile_offsets(columns, Q[3])
    k = k + (request * KEY[0] + key_head * KEY[2]) + tile_offsets(columns, KEY[3])
    v = v + (request * VALUE[0] + head * VALUE[2] + top * VALUE[3]) + tile_offsets(rows, VALUE[3])
    out = out + (request * OUT[0] + head * OUT[2] + top * OUT[3]) + tile_offsets(rows, OUT[3])
    a += request * A[0] + head * A[2]
    b += request * B[0] + head * B[2]
    head_A_log = tl.load(A_log + head * HEADWISE[0])
    head_dt_bias = tl.load(dt_bias + head * HEADWISE[1])

    for first in range(0, T, AHEAD):
        # The compiler cannot move a load above a store, so AHEAD tokens are fetched before any is used.
        tokens = ()
        for i in tl.static_range(AHEAD):
            t = tl.cast(first + i, INDEX)
            tokens += ((  # type: ignore[assignment]
                tl.load(q + t * Q[1]), tl.load(k + t * KEY[1]), tl.load(v + t * VALUE[1]),
                tl.load(a + t * A[1]), tl.load(b + t * B[1]),
            ),)  # fmt: skip
        tl.debug_barrier()  # Nor can it move one below a barrier.
        for i in tl.static_range(AHEAD):
            t = tl.cast(first + i, INDEX)
            query, key = tokens[i][0].to(tl.float32), tokens[i][1].to(tl.float32)  # type: ignore[var-annotated]
            alpha = tl.exp(log_decay(tokens[i][3], head_A_log, head_dt_bias))
            beta = write_strength(tokens[i][4])
            key_scale = tl.rsqrt(_dot(key, key) + 1e-6) if NORMALISE else 1.0
            query_scale = scale * tl.rsqrt(_dot(query, query) + 1e-6) if NORMALISE else scale

            error = tokens[i][2].to(tl.float32) - _dot(state, key) * (alpha * key_scale)
            change = error * (beta * key_scale)
            if EARLY_OUTPUT:
                result = _dot(state, query) * alpha + change * _dot(key, query)
                tl.store(out + t * OUT[1], tl.where(live, result * query_scale, 0.0))
            state = state * alpha + change * key
            if snapshots is not None:
                entry = request * SLOTS[2] + t * SLOTS[3]
                row, fits = find_slot(snapshot_slots, entry, snapshot_count, request)
                tl.store(snapshots + (row * SNAPSHOT[0] + t * SNAPSHOT[1]), state, mask=live & fits)
            if target is not None and i == AHEAD - 1:
                tl.store(target, state, mask=live & keep & (t == T - 1))
            if not EARLY_OUTPUT:
                tl.store(out + t * OUT[1], tl.where(live, _dot(state, query) * query_scale, 0.0))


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
) -> None:
    """Launch `advance_states` once. Arguments may have any strides; callers check everything else."""
    batch, tokens, value_heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    if batch == 0 or tokens == 0:
        return
    state_bytes = 4 if source is None else source.element_size()
    tiling = tiling or choose_tiling(v, key_size, state_bytes, snapshots is not None)
    vector = 16 // state_bytes
    abreast = min(tiling.rows, 32 * tiling.warps * vector // tiling.width)
    ahead = max(n for n in range(1, MOST_TOKENS_AHEAD + 1) if tokens % n == 0)
    states_and_slots = (source, target, read_slots, write_slots, snapshots, snapshot_slots)
    tensors = (q, k, v, out, a, b, A_log, dt_bias, *states_and_slots)
    narrow = tiling.narrow_offsets and all(x is None or x.untyped_storage().nbytes() < 2**31 for x in tensors)
    with torch.cuda.device_of(v):
        advance_states[(batch * value_heads * (value_size // tiling.rows),)](
            *tensors, float(scale),
            0 if source is None else source.shape[0], 0 if snapshots is None else snapshots.shape[0],
            q.stride(), k.stride(), v.stride(), out.stride(), a.stride(), b.stride(),
            A_log.stride() + dt_bias.stride(),
            strides_of(read_slots, 1) + strides_of(write_slots, 1) + strides_of(snapshot_slots, 2),
            strides_of(source, 4), strides_of(target, 4), strides_of(snapshots, 5),
            tokens, key_heads, value_heads, key_size, value_size,
            normalise, tiling.rows, tiling.width, abreast, vector, ahead, tiling.early_output,
            tl.int32 if narrow else tl.int64,
            num_warps=tiling.warps, num_stages=1, maxnreg=tiling.registers,
        )  # fmt: skip
