"""DeepSeek's routing, for use inside Triton kernels."""

import triton
import triton.language as tl

from ..common.indexing import padded

_GONE = tl.constexpr(-(2**31))


@triton.jit
def _ordered(x):
    """Integers above _GONE, in the order of the floats. Even among NaNs, no expert is then chosen twice."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _first_largest(keys, index, axis: tl.constexpr):
    """A mask of the largest key along `axis`; of equal ones, that with the lowest index."""
    largest = keys == tl.max(keys, axis, keep_dims=True)
    return index == tl.min(tl.where(largest, index, 2**30), axis, keep_dims=True)


@triton.jit
def route(
    logits, bias,  # [T, GROUPS * GROUP], [GROUPS * GROUP]
    token,  # [N]
    GROUPS: tl.constexpr, GROUP: tl.constexpr, KEPT: tl.constexpr, TOP_K: tl.constexpr,
):  # fmt: skip
    """Each token's experts, best first, and their weights: [N, RANKS] each, of which TOP_K count."""
    group, member = tl.arange(0, padded(GROUPS))[None, :, None], tl.arange(0, padded(GROUP))[None, None, :]
    expert, real = group * GROUP + member, (group < GROUPS) & (member < GROUP)
    row = token.to(tl.int64)[:, None, None] * (GROUPS * GROUP)
    s = tl.div_rn(1.0, 1.0 + tl.exp(-tl.load(logits + row + expert, real, 0.0).to(tl.float32)))
    z = s + tl.load(bias + expert, real, 0.0).to(tl.float32)
    keys = tl.where(real, _ordered(z), _GONE)

    best = _first_largest(keys, member, 2)
    second = _first_largest(tl.where(best, _GONE, keys), member, 2)
    scores = _ordered(tl.sum(tl.where(best | second, z, 0.0), 2, keep_dims=True))
    scores = tl.where(group < GROUPS, scores, _GONE)
    for _ in range(KEPT):
        scores = tl.where(_first_largest(scores, group, 1), _GONE, scores)
    PLACES: tl.constexpr = padded(GROUPS) * padded(GROUP)
    keys = tl.where(scores == _GONE, keys, _GONE).reshape(token.shape[0], PLACES)

    RANKS: tl.constexpr = padded(TOP_K)
    place, rank = tl.arange(0, PLACES)[None, :], tl.arange(0, RANKS)[None, :]
    chosen = tl.zeros([token.shape[0], RANKS], tl.int32)
    for turn in range(TOP_K):
        taken = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), place, PLACES), 1, keep_dims=True)
        keys = tl.where(place == taken, _GONE, keys)
        chosen = tl.where(rank == turn, taken, chosen)
    weights = tl.where(rank < TOP_K, tl.gather(s.reshape(keys.shape), chosen, 1), 0.0)
    experts = chosen // padded(GROUP) * GROUP + chosen % padded(GROUP)
    return experts, weights / (tl.sum(weights, 1, keep_dims=True) + 1e-20)
