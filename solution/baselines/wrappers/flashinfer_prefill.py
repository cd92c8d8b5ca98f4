"""FlashInfer's prefill at its best: the gates in one launch, then the faster of its two paths, as a graph."""

from functools import partial

import torch
import triton
import triton.language as tl
from flashinfer.gdn_prefill import chunk_gated_delta_rule
from torch import Tensor

from .replay import FastestGraph

_BLOCK = 256


@triton.jit(do_not_specialize=["count"])
def compute_gates(a, b, A_log, dt_bias, alpha, beta, count, HV: tl.constexpr, BLOCK: tl.constexpr):
    """FlashInfer takes the decay factor itself, not its log. Its own gate option launches ten kernels."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    x = tl.load(a + index, mask=mask).to(tl.float32) + tl.load(dt_bias + index % HV)
    logit = tl.load(b + index, mask=mask).to(tl.float32)
    rate = tl.exp(tl.load(A_log + index % HV)) * (tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x))))
    tl.store(alpha + index, tl.exp(-rate), mask=mask)
    tl.store(beta + index, tl.sigmoid(logit), mask=mask)


def _prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    output: Tensor,
    new_state: Tensor,
    *,
    use_cp: bool | str,
) -> None:
    alpha, beta = (torch.empty_like(a, dtype=torch.float32) for _ in range(2))
    grid = (triton.cdiv(a.numel(), _BLOCK),)
    compute_gates[grid](a, b, A_log, dt_bias, alpha, beta, a.numel(), a.shape[1], _BLOCK)
    chunk_gated_delta_rule(
        q, k, v, alpha, beta, scale, initial_state=state, output_final_state=True, cu_seqlens=cu_seqlens,
        output=output, output_state=new_state, use_cp=use_cp,
    )  # fmt: skip


_fastest = FastestGraph(partial(_prefill, use_cp=False), partial(_prefill, use_cp="auto"))


def run(*inputs_then_outputs: Tensor | float) -> None:
    _fastest(*inputs_then_outputs)
