"""FlashInfer's decode. It updates the state in place; a copy here would be timed against it."""

import torch
from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose
from torch import Tensor


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    output = torch.empty_like(v)  # Left to itself, FlashInfer spends a launch on zeroing one.
    return gated_delta_rule_decode_pretranspose(
        q, k, v, state, A_log, a, dt_bias, b, scale=scale or None, output=output, use_qk_l2norm=False
    )
