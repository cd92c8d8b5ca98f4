"""Prefill in chunks, as tensor cores take it, to learn what that algorithm's rounding costs on given inputs.

Where keys are alike, the chunk's inverse cancels large terms, so a right kernel errs several times as much
as rounding its inputs would explain.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus

from harness.families.tensors import Case

# Tokens in a sequence's first chunk, and in the rest. Errors grow along a chunk, so kernels differ by these.
CHUNKINGS = ((64, 64), (128, 128), (32, 64), (64, 64), (128, 128), (16, 64), (64, 128), (48, 64))
_LEAST_LOG_GATE = -30.0  # a lower one would swallow its neighbours in a running sum


def prefill(case: Case, rounded: Callable[[Tensor], Tensor], first_chunk: int, chunk: int) -> list[Tensor]:
    """The output and the last states, in float32. Each operand of a product goes through `rounded`."""
    q, k, v, a, b = (case.tensor(name).float().transpose(0, 1) for name in "qkvab")  # heads first
    q, k = (x.repeat_interleave(len(v) // len(x), dim=0) for x in (q, k))
    rates = case.tensor("A_log").float().exp()[:, None] * softplus(a + case.tensor("dt_bias")[:, None])
    tokens = (q, k, v, (-rates).clamp(min=_LEAST_LOG_GATE), b.sigmoid())
    bounds, first = case.tensor("cu_seqlens").tolist(), case.inputs.get("state")
    output, states = torch.zeros_like(v), v.new_zeros(len(bounds) - 1, len(v), v.shape[2], k.shape[2])
    for sequence, (start, end) in enumerate(pairwise(bounds)):
        if end > start:
            state = first[sequence].float() if isinstance(first, Tensor) else states[sequence]
            for left, right in pairwise([start, *range(start + first_chunk, end, chunk), end]):
                output[:, left:right], state = _chunk(rounded, state, *(x[:, left:right] for x in tokens))
            states[sequence] = state
    return [output.transpose(0, 1) * float(case.inputs.get("scale") or k.shape[2] ** -0.5), states]


def _chunk(
    rounded: Callable[[Tensor], Tensor],
    state: Tensor,  # [heads, V, K]
    q: Tensor,  # [heads, tokens, K]
    k: Tensor,
    v: Tensor,  # [heads, tokens, V]
    log_gate: Tensor,  # [heads, tokens]
    beta: Tensor,
) -> tuple[Tensor, Tensor]:
    logs = log_gate.cumsum(1).unsqueeze(2)
    kept, between = logs.exp(), (logs - logs.mT).tril().exp().tril()
    inverse = torch.linalg.solve_triangular(
        beta.unsqueeze(2) * between * (k @ k.mT), beta.diag_embed(), upper=False, unitriangular=True
    )
    stored = rounded(state).mT
    updates = rounded(inverse) @ rounded(v - kept * (k @ stored))
    output = kept * (q @ stored) + rounded(between * (q @ k.mT)) @ rounded(updates)
    return output, kept[:, -1:] * state + rounded(between[:, -1:].mT * updates).mT @ k
