"""The FP8 mixture of experts: a plain kernel to build on.

The kernel does both matrix products, and torch the routing, SwiGLU and the sum. A fast entry fuses those.
"""

import torch
import triton
import triton.language as tl

TOP_K, GROUPS, KEPT_GROUPS = 8, 8, 4
BLOCK = 128  # weights have a scale for each square of this size
ROWS = 32  # of x, in each tile
WARPS = 4


@triton.jit
def grouped_gemm(
    x, w, w_scale, starts, y, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """y = x @ w[expert].T, where rows starts[expert] to starts[expert + 1] of x are that expert's.

    x is [rows, K] bf16, w [experts, N, K] e4m3, and y [rows, N] float32. fp16 would overflow.
    """
    expert, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, k = block * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK)
    w += (expert * N + columns) * K + k[:, None]
    w_scale += (expert * (N // BLOCK) + block) * (K // BLOCK)
    end = tl.load(starts + expert + 1)
    for first in range(tl.load(starts + expert), end, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for step in range(K // BLOCK):
            tile = tl.load(x + rows * K + step * BLOCK + k[None, :], mask=rows < end, other=0.0)
            total += tl.dot(tile, tl.load(w + step * BLOCK).to(tl.bfloat16)) * tl.load(w_scale + step)
        tl.store(y + rows * N + columns, total, mask=rows < end)


def multiply(x, w, w_scale, starts):
    experts, n, k = w.shape
    y = torch.empty(len(x), n, dtype=torch.float32, device=x.device)
    grouped_gemm[experts, n // BLOCK](x.bfloat16(), w, w_scale, starts, y, n, k, ROWS, BLOCK, num_warps=WARPS)
    return y


def route(logits, bias):
    """[tokens, experts] each: whether it is chosen, and its share. The bias only sways the choice."""
    scores = logits.sigmoid()
    ranks = (scores + bias).unflatten(1, (GROUPS, -1))
    dropped = ranks.topk(2).values.sum(2).topk(GROUPS - KEPT_GROUPS, largest=False).indices
    ranks = ranks.scatter(1, dropped[:, :, None].expand(-1, -1, ranks.shape[2]), -torch.inf)
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, ranks.flatten(1).topk(TOP_K).indices, True)
    return chosen, scores / ((scores * chosen).sum(1, keepdim=True) + 1e-20)


def run(
    routing_logits, routing_bias, hidden_states, hidden_states_scale, gemm1_weights, gemm1_weights_scale,
    gemm2_weights, gemm2_weights_scale, local_expert_offset, routed_scaling_factor,
):  # fmt: skip
    chosen, shares = route(routing_logits, routing_bias)
    local = slice(local_expert_offset, local_expert_offset + len(gemm1_weights))
    experts, tokens = chosen[:, local].T.nonzero(as_tuple=True)  # a row for each pair, sorted by expert
    starts = torch.searchsorted(
        experts.contiguous(), torch.arange(len(gemm1_weights) + 1, device=experts.device)
    )

    x = hidden_states.float() * hidden_states_scale.T.repeat_interleave(BLOCK, dim=1)
    up, gate = multiply(x[tokens], gemm1_weights, gemm1_weights_scale, starts).chunk(2, dim=1)
    y = multiply(up * torch.nn.functional.silu(gate), gemm2_weights, gemm2_weights_scale, starts)
    y *= routed_scaling_factor * shares[:, local][tokens, experts, None]
    return torch.zeros(x.shape, device=x.device).index_add_(0, tokens, y).bfloat16()
