"""What the Triton kernel does to a row tile: gathering its tokens, and both products."""

import triton
import triton.language as tl

from ..common.indexing import padded
from ..common.portable import fence_async, interpreted, narrow
from .job import BLOCK, FP8_MAX

_BLOCK = tl.constexpr(BLOCK)
_FP8_MAX = tl.constexpr(FP8_MAX)
_FMA = tl.constexpr("fma.rn.f32 $0, $1, $2, $3;")
# A loop that all but never repeats, and that the assembler cannot remove.
_BOUNDARY = tl.constexpr("{.reg .pred p; AGAIN: mov.u32 $0, %clock; setp.eq.u32 p, $0, 0; @p bra.uni AGAIN;}")


@triton.jit
def gather(x, x_scale, token, live, tokens, rows, scales, H: tl.constexpr, ROWS: tl.constexpr):
    """Copy N tokens to `rows` [N, H], and their scales to `scales` [H / 128, ROWS]. The rest are zeros."""
    WIDTH: tl.constexpr = min(padded(H), 2048)
    row, block = tl.arange(0, token.shape[0]), tl.arange(0, padded(H // _BLOCK))[:, None]
    real = block < H // _BLOCK
    scale = tl.load(x_scale + block.to(tl.int64) * tokens + token[None, :], real & live[None, :], 0.0)
    for start in range(0, H, WIDTH):
        channel = start + tl.arange(0, WIDTH)[None, :]
        values = tl.load(x + token.to(tl.int64)[:, None] * H + channel, live[:, None] & (channel < H), 0.0)
        tl.store(rows + row[:, None] * H + channel, values, channel < H)
    tl.store(scales + block * ROWS + row[None, :], scale, real)


@triton.jit
def _add_scaled(total, product, scale, FINISH: tl.constexpr):
    """total + product * scale. With FINISH, the compilers may put none of it after the next product.

    Left alone they overlap the two, and two products and two totals are more than a thread's registers.
    """
    if interpreted():
        return total + product * scale
    else:
        total = tl.inline_asm_elementwise(_FMA, "=r,r,r,r", [product, scale, total], tl.float32, False, 1)
        if FINISH:
            tl.inline_asm_elementwise(_BOUNDARY, "=r", [], tl.int32, False, 1)
        return total


@triton.jit
def multiply(
    values, scales, slot,  # a descriptor of [slots * ROWS, 128 STEPS] e4m3, and [slots, STEPS, ROWS]
    weights, weight_scales, left, right,  # a descriptor, its scales, and two of its blocks of rows
    STEPS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """values @ weights.T for both blocks of rows. Each step has its own scales, and is added in fp32."""
    fence_async()
    one, other = tl.zeros([ROWS, _BLOCK], tl.float32), tl.zeros([ROWS, _BLOCK], tl.float32)
    scales += slot * (STEPS * ROWS) + tl.arange(0, ROWS)[:, None]
    left_scales, right_scales = weight_scales + left * STEPS, weight_scales + right * STEPS
    # Scales are loaded a step ahead.
    scale, left_scale, right_scale = tl.load(scales), tl.load(left_scales), tl.load(right_scales)
    for step in range(STEPS):
        to_left, to_right = scale * left_scale, scale * right_scale
        ahead = tl.minimum(step + 1, STEPS - 1)
        scale = tl.load(scales + ahead * ROWS)
        left_scale, right_scale = tl.load(left_scales + ahead), tl.load(right_scales + ahead)
        part = values.load([slot * ROWS, step * _BLOCK])
        left_rows = weights.load([left * _BLOCK, step * _BLOCK])
        right_rows = weights.load([right * _BLOCK, step * _BLOCK])
        one = _add_scaled(one, tl.dot(part, left_rows.T), to_left, FINISH=True)
        other = _add_scaled(other, tl.dot(part, right_rows.T), to_right, FINISH=False)
    return one, other


@triton.jit
def swiglu(up, gate):
    """up * silu(gate) in e4m3, and each row's scale."""
    mixed = up * (gate * tl.sigmoid(tl.maximum(gate, -88.0)))
    unit = tl.maximum(tl.max(tl.abs(mixed), 1), 1e-30) / _FP8_MAX
    return (mixed * (1 / unit)[:, None]).to(tl.float8e4nv), unit


@triton.jit
def add_share(targets, share, live, adds):
    """A token's first expert stores its share, and the others add theirs."""
    earlier = tl.load(targets, live & adds, 0.0, cache_modifier=".cg")
    tl.store(targets, narrow(earlier.to(tl.float32) + narrow(share, tl.bfloat16), tl.bfloat16), live)
