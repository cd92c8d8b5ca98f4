"""Gated DeltaNet prefill: a plain kernel to build on.

It goes token by token. A fast one takes a chunk of tokens at a time, as matrix products.
"""

import torch
import triton
import triton.language as tl

ROWS = 128  # of one head's state, for each program
WARPS = 8


@triton.jit
def recurrence(
    q, k, v, state, decay, beta, cu_seqlens, scale, output, new_state,
    HK: tl.constexpr, HV: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Run one head of one sequence. The state is [value, key], and its rows are independent.

    S  *= decay
    S  += beta * outer(v - S @ k, k)
    out = scale * S @ q
    """
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, D)
    cells = ((sequence * HV + head) * D + rows[:, None]) * D + columns[None, :]
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)

    S = tl.load(state + cells)
    for token in range(start, end):
        slot = token * HV + head
        at_key, at_value = slot // (HV // HK) * D + columns[None, :], slot * D + rows
        query, key = tl.load(q + at_key).to(tl.float32), tl.load(k + at_key).to(tl.float32)
        S *= tl.load(decay + slot)
        change = tl.load(beta + slot) * (tl.load(v + at_value) - tl.sum(S * key, axis=1))
        S += change[:, None] * key
        tl.store(output + at_value, scale * tl.sum(S * query, axis=1))
    tl.store(new_state + cells, tl.where(end > start, S, 0))  # an empty sequence ends with zeros


def run(q, k, v, state, A_log, a, dt_bias, b, cu_seqlens, scale):
    sequences, (_, heads, size) = len(cu_seqlens) - 1, v.shape
    output = torch.empty_like(v)
    new_state = torch.empty(sequences, heads, size, size, dtype=torch.float32, device=v.device)
    if state is None:
        state = torch.zeros_like(new_state)
    decay = torch.exp(-A_log.exp() * torch.nn.functional.softplus(a + dt_bias))
    recurrence[sequences, heads, size // ROWS](
        q, k, v, state, decay, b.float().sigmoid(), cu_seqlens, scale or size**-0.5, output, new_state,
        k.shape[1], heads, size, ROWS, num_warps=WARPS,
    )  # fmt: skip
    return output, new_state
