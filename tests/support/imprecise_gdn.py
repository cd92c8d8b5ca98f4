"""GDN prefill of one sequence: right but imprecise ways to compute it, and tensors as unkind as a model's."""

import torch
from torch.nn.functional import normalize, silu, softplus

HEAD_SIZE = 128


def model_like(kind, tokens, seed=0, key_heads=2):
    """`drifting` has keys and values that change slowly, with no decay; `outliers` a few huge values."""
    generator, heads = torch.Generator().manual_seed(seed), 2 * key_heads

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    q, k, v = (normal(tokens, count, HEAD_SIZE) for count in (key_heads, key_heads, heads))
    gates = {
        "A_log": torch.linspace(0.5, 2.7, heads),
        "a": 2 * normal(tokens, heads),
        "dt_bias": torch.full((heads,), -5.0),
        "b": normal(tokens, heads),
    }
    if kind == "drifting":
        k, v = (normalize(x.cumsum(0), dim=-1) for x in (k, v))
        gates |= {"A_log": torch.full((heads,), -20.0), "b": torch.full((tokens, heads), 4.0)}
    else:
        v = v.where(normal(*v.shape) < 3.5, 3000 * v)
    tensors = {"q": normalize(silu(q), dim=-1), "k": normalize(k, dim=-1), "v": 0.08 * v / v.std()}
    tensors |= {"state": 0.002 * normal(1, heads, HEAD_SIZE, HEAD_SIZE), **gates}
    return {name: x.bfloat16() if name in ["q", "k", "v", "a", "b"] else x for name, x in tensors.items()}


def narrow(x):
    return x.bfloat16().float()


def operands(q, k, v, A_log, a, dt_bias, b):
    """Heads first, in float32; the gate as its logarithm."""
    q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], dim=1) for x in (q, k))
    log_gate = -A_log.exp() * softplus(a.float() + dt_bias)
    return [x.float().transpose(0, 1) for x in (q, k, v, log_gate, b.float().sigmoid())]


def recurrent(q, k, v, state, A_log, a, dt_bias, b, rounded=lambda x: x):
    """Token by token. Every operand of a product goes through `rounded`."""
    q, k, v, log_gate, beta = operands(q, k, v, A_log, a, dt_bias, b)
    state, rows = state[0], []
    for t in range(q.shape[1]):
        state = log_gate[:, t, None, None].exp() * state
        change = beta[:, t, None, None] * (v[:, t, :, None] - rounded(state) @ k[:, t, :, None])
        state = state + rounded(change) * k[:, t, None]
        rows.append((rounded(state) @ q[:, t, :, None])[..., 0])
    return (torch.stack(rows) * HEAD_SIZE**-0.5).bfloat16(), state[None]


def bf16_operands(*inputs):
    return recurrent(*inputs, rounded=narrow)


def bf16_chunks(q, k, v, state, A_log, a, dt_bias, b):
    """Chunks of 64 tokens, as tensor cores take them: bf16 operands, an fp16 inverse, float32 sums."""
    state, rows = state[0], []
    chunks = (x.split(64, dim=1) for x in operands(q, k, v, A_log, a, dt_bias, b))
    for q, k, v, log_gate, beta in zip(*chunks, strict=True):
        total = log_gate.cumsum(1)[..., None]
        decay, eye = (total - total.mT).tril().exp().tril(), torch.eye(q.shape[1], device=q.device)
        system = eye + (beta[..., None] * (k @ k.mT) * decay).tril(-1).half().float()
        inverse = torch.linalg.solve_triangular(system, eye, upper=False).half().float()
        change = narrow(inverse * beta[:, None]) @ narrow(v - total.exp() * (k @ narrow(state).mT))
        rows.append(total.exp() * (q @ narrow(state).mT) + narrow(q @ k.mT * decay) @ narrow(change))
        state = total[:, -1:].exp() * state + narrow((total[:, -1:] - total).exp() * change).mT @ k
    return (torch.cat(rows, dim=1).transpose(0, 1) * HEAD_SIZE**-0.5).bfloat16(), state[None]
