"""The token-by-token kernel behind decode, pooled decode and multi-token verification."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .gates import log_decay, write_strength


@triton.jit
def _inverse_norm(x):
    return tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def _row_dot(tile, vector):
    """[PIECES, ROWS, WIDTH] . [PIECES, 1, WIDTH] -> [1, ROWS, 1], summing within a thread first."""
    return tl.sum(tl.sum(tile * vector, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _slot(slots, STRIDE: tl.constexpr, request):
    if slots is None:
        return request
    else:
        return tl.load(slots + request * STRIDE).to(tl.int64)


@triton.jit
def advance_states(
    q, k,                      # [B, T, HK, K]
    v, out,                    # [B, T, HV, V]
    a, b,                      # [B, T, HV]
    A_log, dt_bias,            # [HV]
    source, target,            # [slots, HV, V, K]; None: start from zero, keep nothing
    read_slots, write_slots,   # [B]; None: the request's own row
    snapshots,                 # [rows, >= T, HV, V, K] or None
    scale, slot_count,
    Q: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, OUT: tl.constexpr,     # strides
    A: tl.constexpr, B: tl.constexpr, HEADWISE: tl.constexpr, SLOTS: tl.constexpr,
    SOURCE: tl.constexpr, TARGET: tl.constexpr, SNAPSHOT: tl.constexpr,
    T: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    NORMALISE: tl.constexpr, SNAPSHOT_BY_SLOT: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, AHEAD: tl.constexpr,
    LOAD_POLICY: tl.constexpr, STORE_POLICY: tl.constexpr,
):  # fmt: skip
    """Advance every request by T tokens. For each:

        S   = exp(log_decay) * S
        S   = S + beta * outer(v - S @ k, k)    -> snapshots
        out = scale * S @ q

    Rows of S are independent, so a program keeps ROWS rows of one head in registers, in fp32. It holds
    them as [K / WIDTH, ROWS, WIDTH]: the narrower a piece, the fewer lanes share a row and the fewer
    shuffles a dot product takes. A request whose read slot is outside the pool is padding: it gets a zero
    output and writes no state.
    """
    program = tl.program_id(0)
    head = (program // (V // ROWS) % HV).to(tl.int64)
    request = (program // (V // ROWS * HV)).to(tl.int64)
    key_head = head // (HV // HK)
    rows = (program % (V // ROWS) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :, None]
    columns = tl.arange(0, K // WIDTH)[:, None, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    columns = columns.to(tl.int64)

    read = _slot(read_slots, SLOTS[0], request)
    write = _slot(write_slots, SLOTS[1], request)
    live = True if read_slots is None else (read >= 0) & (read < slot_count)
    if source is None:
        state = tl.zeros((K // WIDTH, ROWS, WIDTH), tl.float32)
    else:
        source += read * SOURCE[0] + head * SOURCE[1] + rows * SOURCE[2] + columns * SOURCE[3]
        state = tl.load(source, mask=live, eviction_policy=LOAD_POLICY).to(tl.float32)

    q += request * Q[0] + key_head * Q[2] + columns * Q[3]
    k += request * KEY[0] + key_head * KEY[2] + columns * KEY[3]
    v += request * VALUE[0] + head * VALUE[2] + rows * VALUE[3]
    out += request * OUT[0] + head * OUT[2] + rows * OUT[3]
    a += request * A[0] + head * A[2]
    b += request * B[0] + head * B[2]
    if snapshots is not None:
        snapshots += (read if SNAPSHOT_BY_SLOT else request) * SNAPSHOT[0]
        snapshots += head * SNAPSHOT[2] + rows * SNAPSHOT[3] + columns * SNAPSHOT[4]
    head_A_log = tl.load(A_log + head * HEADWISE[0])
    head_dt_bias = tl.load(dt_bias + head * HEADWISE[1])

    for group in range(T // AHEAD):
        first = tl.cast(group, tl.int64) * AHEAD
        # The compiler cannot move a load above a store, so AHEAD tokens are fetched before any is used.
        tokens = ()
        for i in tl.static_range(AHEAD):
            t = first + i
            tokens += ((
                tl.load(q + t * Q[1]), tl.load(k + t * KEY[1]), tl.load(v + t * VALUE[1]),
                tl.load(a + t * A[1]), tl.load(b + t * B[1]),
            ),)  # fmt: skip
        for i in tl.static_range(AHEAD):
            t = first + i
            query, key, value, token_a, token_b = tokens[i]
            query, key = query.to(tl.float32), key.to(tl.float32)
            alpha = tl.exp(log_decay(token_a, head_A_log, head_dt_bias))
            key_scale = _inverse_norm(key) if NORMALISE else 1.0
            query_scale = scale * _inverse_norm(query) if NORMALISE else scale

            error = value.to(tl.float32) - (alpha * key_scale) * _row_dot(state, key)
            state = alpha * state + (write_strength(token_b) * key_scale * error) * key
            if snapshots is not None:
                tl.store(snapshots + t * SNAPSHOT[1], state, mask=live, eviction_policy=STORE_POLICY)
            if target is not None and AHEAD == T and i == T - 1:
                _keep(
                    target,
                    TARGET,
                    state,
                    write,
                    head,
                    rows,
                    columns,
                    live,
                    write_slots,
                    slot_count,
                    STORE_POLICY,
                )
            tl.store(out + t * OUT[1], tl.where(live, query_scale * _row_dot(state, query), 0.0))

    if target is not None and AHEAD != T:
        _keep(target, TARGET, state, write, head, rows, columns, live, write_slots, slot_count, STORE_POLICY)


@triton.jit
def _keep(
    target,
    TARGET: tl.constexpr,
    state,
    write,
    head,
    rows,
    columns,
    live,
    write_slots,
    slot_count,
    POLICY: tl.constexpr,
):
    if write_slots is not None:
        live = live & (write >= 0) & (write < slot_count)
    target += write * TARGET[0] + head * TARGET[1] + rows * TARGET[2] + columns * TARGET[3]
    tl.store(target, state, mask=live, eviction_policy=POLICY)


class Tiling(NamedTuple):
    rows: int
    width: int
    warps: int
    load_policy: str = ""
    store_policy: str = ""


def choose_tiling(v: Tensor, key_size: int) -> Tiling:
    if not v.is_cuda:
        return Tiling(v.shape[3], min(32, key_size), 1)  # The interpreter's cost is per program.
    return Tiling(4, key_size, 1)


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0,) if tensor is None else tuple(tensor.stride())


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
    normalise: bool = False,
    snapshot_by_slot: bool = False,
    tiling: Tiling | None = None,
) -> None:
    """Launch `advance_states` once. Arguments may have any strides; callers check everything else."""
    batch, tokens, value_heads, value_size = v.shape
    key_heads, key_size = k.shape[2:]
    if batch == 0 or tokens == 0:
        return
    tiling = tiling or choose_tiling(v, key_size)
    slot_count = len(source) if source is not None and read_slots is not None else 0
    ahead = max(n for n in range(1, 9) if tokens % n == 0)
    advance_states[(batch * value_heads * (value_size // tiling.rows),)](
        q, k, v, out, a, b, A_log, dt_bias, source, target, read_slots, write_slots, snapshots,
        float(scale), slot_count,
        q.stride(), k.stride(), v.stride(), out.stride(), a.stride(), b.stride(),
        A_log.stride() + dt_bias.stride(), _strides(read_slots) + _strides(write_slots),
        _strides(source), _strides(target), _strides(snapshots),
        tokens, key_heads, value_heads, key_size, value_size, normalise, snapshot_by_slot,
        tiling.rows, tiling.width, ahead, tiling.load_policy, tiling.store_policy,
        num_warps=tiling.warps, num_stages=1,
    )  # fmt: skip
