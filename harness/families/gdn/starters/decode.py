"""Gated DeltaNet decode: a plain kernel to build on."""

import torch
import triton
import triton.language as tl

ROWS = 64  # of one head's state, for each program
WARPS = 4


@triton.jit
def decode_step(
    q, k, v, state, A_log, a, dt_bias, b, scale, output, new_state,
    HK: tl.constexpr, HV: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Advance every sequence by one token. The state is [value, key], and its rows are independent.

    S   = exp(-exp(A_log) softplus(a + dt_bias)) * state
    S  += sigmoid(b) * outer(v - S @ k, k)    -> new_state
    out = scale * S @ q
    """
    slot = tl.program_id(0).to(tl.int64)  # sequence * HV + head
    head, key_slot = slot % HV, slot // (HV // HK)
    rows, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, D)
    cells = (slot * D + rows[:, None]) * D + columns[None, :]

    x = tl.load(a + slot).to(tl.float32) + tl.load(dt_bias + head)
    softplus = tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))  # which cannot overflow
    decay = tl.exp(-tl.exp(tl.load(A_log + head)) * softplus)
    beta = tl.sigmoid(tl.load(b + slot).to(tl.float32))
    query = tl.load(q + key_slot * D + columns).to(tl.float32)[None, :]
    key = tl.load(k + key_slot * D + columns).to(tl.float32)[None, :]
    value = tl.load(v + slot * D + rows).to(tl.float32)

    S = decay * tl.load(state + cells)
    S += (beta * (value - tl.sum(S * key, axis=1)))[:, None] * key
    tl.store(new_state + cells, S)
    tl.store(output + slot * D + rows, scale * tl.sum(S * query, axis=1))


def run(q, k, v, state, A_log, a, dt_bias, b, scale):
    batch, _, heads, size = v.shape
    output = torch.empty_like(v)
    new_state = torch.empty(batch, heads, size, size, dtype=torch.float32, device=v.device)
    if state is None:
        state = torch.zeros_like(new_state)
    decode_step[batch * heads, size // ROWS](
        q, k, v, state, A_log, a, dt_bias, b, scale or size**-0.5, output, new_state,
        k.shape[2], heads, size, ROWS, num_warps=WARPS,
    )  # fmt: skip
    return output, new_state
