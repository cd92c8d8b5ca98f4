"""The gated delta rule in float64, token by token, and seeded inputs to test kernels against it."""

from itertools import accumulate, pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The range of exp(A_log). A token keeps about 0.999, 0.9 and 0.01 of the state.
DECAY_RATES = {"weak": (5e-4, 2e-3), "mixed": (1e-2, 1.0), "strong": (3.0, 12.0)}


def gates(A_log, a, dt_bias, b):
    """The decay factor alpha (not its log) and beta, shaped as `a`."""
    alpha = torch.exp(-A_log.double().exp() * F.softplus(a.double() + dt_bias.double()))
    return alpha, b.double().sigmoid()


def l2norm(x):
    x = x.double()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def recurrence(q, k, v, alpha, beta, state, scale=None, every_state=False):
    """One sequence: q, k [T, H, K]; v [T, HV, V]; alpha, beta [T, HV]; state [HV, V, K].

    Returns the outputs [T, HV, V] and the last state, or with `every_state` all of them [T, HV, V, K].
    """
    scale = scale or q.shape[-1] ** -0.5
    q, k, v = (x.double().repeat_interleave(len(state) // x.shape[1], dim=1) for x in (q, k, v))
    alpha, beta, state = (x.double() for x in (alpha, beta, state))
    output, states = torch.zeros_like(v), []
    for t in range(len(v)):
        state = alpha[t, :, None, None] * state
        change = beta[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
        state = state + change[:, :, None] * k[t, :, None, :]
        output[t] = scale * torch.einsum("hvk,hk->hv", state, q[t])
        if every_state:
            states.append(state)
    return output, torch.stack(states) if every_state else state


def prefill(q, k, v, state, A_log, a, dt_bias, b, cu_seqlens, scale=None):
    """Packed sequences, in the definition's argument order. As there, an empty one gets a zero state."""
    alpha, beta = gates(A_log, a, dt_bias, b)
    shape = (len(cu_seqlens) - 1, *v.shape[1:], k.shape[-1])
    output = torch.zeros_like(v, dtype=torch.float64)
    new_state = output.new_zeros(shape)
    for i, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        if end > start:
            tokens = (x[start:end] for x in (q, k, v, alpha, beta))
            first = new_state[i] if state is None else state[i]
            output[start:end], new_state[i] = recurrence(*tokens, first, scale)
    return output, new_state


def decode(q, k, v, state, A_log, a, dt_bias, b, scale=None, normalise=False):
    """A batch [B, T, ...]. Returns outputs [B, T, HV, V] and the state after each token [B, T, HV, V, K]."""
    alpha, beta = gates(A_log, a, dt_bias, b)
    if normalise:
        q, k = l2norm(q), l2norm(k)
    rows = [recurrence(*row, scale, True) for row in zip(q, k, v, alpha, beta, state, strict=True)]
    return torch.stack([row[0] for row in rows]), torch.stack([row[1] for row in rows])


def make_inputs(
    tokens,
    states,
    *,
    heads=(4, 8),
    dim=128,
    value_dim=None,
    decay="mixed",
    keys="unit",
    dtype=torch.bfloat16,
    state_dtype=torch.float32,
    seed=0,
    device=DEVICE,
):
    """q, k, v, state, A_log, a, dt_bias, b: `vars()` of the result is in the definitions' argument order.

    `tokens` is the leading shape, (total,) or (B, T), and `states` the number of states. `keys` is "unit",
    "raw" (Gaussian, for kernels that normalise), "correlated" (cosine 0.8) or "repeated" (one key, beta
    near 1). The last two are the hard cases for a chunked kernel's inverse.
    """
    generator = torch.Generator().manual_seed(seed)
    key_heads, value_heads = heads
    value_dim = value_dim or dim

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    q, k = normal(*tokens, key_heads, dim), normal(*tokens, key_heads, dim)
    b = normal(*tokens, value_heads)
    if keys == "correlated":
        k, b = k + 2 * normal(key_heads, dim), b + 2
    elif keys == "repeated":
        k, b = normal(key_heads, dim).expand_as(k), b * 0.1 + 6
    if keys != "raw":
        q, k = l2norm(q), l2norm(k)
    low, high = torch.tensor(DECAY_RATES[decay]).log()
    tensors = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": normal(*tokens, value_heads, value_dim).to(dtype),
        "state": normal(states, value_heads, value_dim, dim).to(state_dtype),
        "A_log": low + (high - low) * torch.rand(value_heads, generator=generator),
        "a": normal(*tokens, value_heads).to(dtype),
        "dt_bias": 0.5 * normal(value_heads),
        "b": b.to(dtype),
    }
    return SimpleNamespace(**{name: x.contiguous().to(device) for name, x in tensors.items()})


def make_prefill_inputs(lengths, **options):
    """`make_inputs` for packed sequences of these lengths, with int64 cu_seqlens last."""
    inputs = make_inputs((sum(lengths),), len(lengths), **options)
    inputs.cu_seqlens = torch.tensor([0, *accumulate(lengths)], device=inputs.q.device)
    return inputs


def relative_error(actual, expected, leading=1):
    """The worst relative L2 error over the first `leading` axes; inf if `actual` is not finite."""
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    if expected.numel() == 0:
        return 0.0
    actual, expected = (x.double().flatten(leading) for x in (actual, expected))
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
