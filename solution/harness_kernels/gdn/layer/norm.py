"""The layer's gated RMS norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.indexing import padded, within
from ...common.portable import store


@triton.jit(do_not_specialize=["count"])
def gate_heads(
    y, out,   # [tokens, HV, D], contiguous; they may be one tensor
    z,        # [tokens, HV * D], with Z elements between tokens
    weight,   # [D]
    eps, count,
    Z: tl.constexpr, WEIGHT: tl.constexpr, HV: tl.constexpr, D: tl.constexpr,
    SILU: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """out = y / rms(y) * weight * gate(z), head by head, for BLOCK of the `count` heads. In fp32."""
    heads = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, padded(D))[None, :]
    real = (heads < count) & within(channels, D)
    values = tl.load(y + heads * D + channels, real, 0.0).to(tl.float32)
    logits = tl.load(z + heads // HV * Z + heads % HV * D + channels, real, 0.0).to(tl.float32)
    gate = logits * tl.sigmoid(logits) if SILU else tl.sigmoid(logits)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + eps)
    weights = tl.load(weight + channels * WEIGHT, within(channels, D), 0.0).to(tl.float32)
    store(out + heads * D + channels, values * weights * gate, real)


def gated_norm(y: Tensor, out: Tensor, z: Tensor, weight: Tensor, eps: float, silu: bool) -> None:
    tokens, heads, size = y.shape
    block = 2048 // padded(size)  # Every thread owns its elements alone, as working in place needs.
    if tokens:
        with torch.cuda.device_of(y):
            gate_heads[(triton.cdiv(tokens * heads, block),)](
                y,
                out,
                z,
                weight,
                eps,
                tokens * heads,
                z.stride(0),
                weight.stride(0),
                heads,
                size,
                silu,
                block,
            )
