"""Inputs for the MoE, and what it should make of them, in plain torch."""

from types import SimpleNamespace

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUTING = {"top_k": 8, "n_group": 8, "topk_group": 4}


def inputs(tokens, hidden=256, intermediate=128, experts=64, local=8, offset=8, seed=0, **routing):
    """Scales are drawn from a standard normal, as the contest's judge draws them."""
    on_device, on_host = torch.Generator(DEVICE).manual_seed(seed + 1000), torch.Generator().manual_seed(seed)

    def normal(*shape, generator=on_device):
        return torch.randn(shape, generator=generator, device=generator.device).to(DEVICE)

    def fp8(*shape):
        return normal(*shape).clamp_(-2, 2).to(torch.float8_e4m3fn)

    return SimpleNamespace(
        routing_logits=normal(tokens, experts, generator=on_host),  # the same routing on every device
        routing_bias=(normal(experts, generator=on_host) / 64).bfloat16(),
        hidden_states=fp8(tokens, hidden),
        hidden_states_scale=normal(hidden // 128, tokens),
        gemm1_weights=fp8(local, 2 * intermediate, hidden),
        gemm1_weights_scale=normal(local, intermediate // 64, hidden // 128),
        gemm2_weights=fp8(local, hidden, intermediate),
        gemm2_weights_scale=normal(local, hidden // 128, intermediate // 128),
        local_expert_offset=offset,
        routed_scaling_factor=2.5,
        **ROUTING | routing,
    )


def local_bias(x):
    """A view of the local experts' bias. Adding more than 1 to it settles a choice."""
    return x.routing_bias[x.local_expert_offset :][: len(x.gemm1_weights)]


def _best(scores, count):
    """A mask of each row's `count` largest scores; of equal ones, the first."""
    order = scores.sort(descending=True, stable=True).indices[:, :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, order, True)


def routing_weights(x):
    """[tokens, experts], zero where an expert is not chosen."""
    s = 1 / (1 + torch.exp(-x.routing_logits.float()))
    z = (s + x.routing_bias.float()).unflatten(1, (x.n_group, -1))
    kept = _best(z.topk(2).values.sum(2), x.topk_group)
    s = s * _best(z.masked_fill(~kept[:, :, None], -torch.inf).flatten(1), x.top_k)
    return s / (s.sum(1, keepdim=True) + 1e-20) * x.routed_scaling_factor


def _widen(weights, scales):
    return weights.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


def expected(x):
    weights = routing_weights(x)
    values = x.hidden_states.float() * x.hidden_states_scale.T.repeat_interleave(128, 1)
    output = torch.zeros_like(values)
    for local, expert in enumerate(
        range(x.local_expert_offset, x.local_expert_offset + len(x.gemm1_weights))
    ):
        if 0 <= expert < weights.shape[1] and len(rows := weights[:, expert].nonzero()[:, 0]):
            both = values[rows] @ _widen(x.gemm1_weights[local], x.gemm1_weights_scale[local]).T
            up, gate = both.chunk(2, dim=1)
            down = _widen(x.gemm2_weights[local], x.gemm2_weights_scale[local])
            output[rows] += weights[rows, expert, None] * ((up * torch.nn.functional.silu(gate)) @ down.T)
    return output


def token_errors(output, wanted):
    """Relative L2 errors. A token that should be zero must be exactly that."""
    return (output.float() - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)


def assert_right(x, output):
    """Rounding the SwiGLU's result to e4m3 costs 0.025 on average, and up to 1/17 where one value rules."""
    assert output.dtype == torch.bfloat16
    assert token_errors(output, expected(x)).max() < 0.06
