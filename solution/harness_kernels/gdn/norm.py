"""The layer's gated RMS norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["count"])
def gate_heads(
    y,        # [tokens, HV, D], contiguous; replaced by the result
    z,        # [tokens, HV * D], with Z elements between tokens
    weight,   # [D]
    eps, count,
    Z: tl.constexpr, WEIGHT: tl.constexpr, HV: tl.constexpr, D: tl.constexpr,
    SILU: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """y = y / rms(y) * weight * gate(z), head by head, for BLOCK of the `count` heads. In fp32."""
    heads = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, D)[None, :]
    y += heads * D + channels
    values = tl.load(y, mask=heads < count, other=0.0).to(tl.float32)
    logits = tl.load(z + heads // HV * Z + heads % HV * D + channels, mask=heads < count, other=0.0)
    logits = logits.to(tl.float32)
    gate = logits * tl.sigmoid(logits) if SILU else tl.sigmoid(logits)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + eps)
    tl.store(y, values * tl.load(weight + channels * WEIGHT).to(tl.float32) * gate, mask=heads < count)


def gated_norm_(y: Tensor, z: Tensor, weight: Tensor, eps: float, silu: bool) -> None:
    tokens, heads, size = y.shape
    block = 2048 // size  # Every thread owns its elements alone, as working in place needs.
    if tokens:
        with torch.cuda.device_of(y):
            gate_heads[(triton.cdiv(tokens * heads, block),)](
                y, z, weight, eps, tokens * heads, z.stride(0), weight.stride(0), heads, size, silu, block
            )
