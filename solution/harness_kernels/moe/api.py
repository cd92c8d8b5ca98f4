"""The FP8 MoE as a library function: its argument checks, and the choice of a path."""

import torch
from torch import Tensor

from ..common.checks import FLOATS, aligned, check_runnable, expect, expect_contiguous
from ..common.gpus import require_fp8
from ..common.ops import mutating_op
from . import slices, tiles, triton_path
from .job import BLOCK, Job, Sizes

_FP8, _FP32, _BF16 = (torch.float8_e4m3fn,), (torch.float32,), (torch.bfloat16,)
_MOST_EXPERTS = 1024
_MOST_CHANNELS = 2**18  # the Triton path has a counter for each column of the output
_MOST_CHOICES = 2**30  # of all tokens together; they are counted in 32 bits


@mutating_op("fp8_block_scale_moe", mutates=("output",))
def _run(
    logits: Tensor,
    bias: Tensor,
    x: Tensor,
    x_scale: Tensor,
    w1: Tensor,
    w1_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    output: Tensor,
    first_expert: int,
    factor: float,
    groups: int,
    kept_groups: int,
    top_k: int,
) -> None:
    check_runnable(x.device)
    require_fp8(x.device, "fp8_block_scale_moe")
    if len(x):
        local_experts, hidden, intermediate = w2.shape
        sizes = Sizes(hidden, intermediate, len(bias), local_experts, groups, kept_groups, top_k)
        w1, w2 = (w if aligned(w) else w.clone() for w in (w1, w2))  # for TMA
        tensors = map(Tensor.contiguous, (logits, bias, x, x_scale, w1, w1_scale, w2, w2_scale))
        job = Job._make((*tensors, output, first_expert, factor, sizes))
        (slices if slices.supports(job) else tiles if tiles.supports(job) else triton_path).launch(job)


def _check_routing(tokens: int, experts: int, groups: int, kept_groups: int, top_k: int) -> None:
    if experts > _MOST_EXPERTS:
        raise ValueError(f"routing_logits has {experts} experts; the most is {_MOST_EXPERTS}")
    if groups < 1 or experts % groups or experts < 2 * groups:
        raise ValueError(
            f"n_group is {groups}; it must divide the {experts} experts into groups of 2 or more"
        )
    if not 1 <= kept_groups <= groups:
        raise ValueError(f"topk_group is {kept_groups}; it must be from 1 to n_group, {groups}")
    eligible = experts // groups * kept_groups
    if not 1 <= top_k <= eligible:
        raise ValueError(f"top_k is {top_k}; it must be from 1 to the {eligible} experts of the kept groups")
    if tokens * top_k > _MOST_CHOICES:
        raise ValueError(
            f"hidden_states has {tokens} tokens; pass at most {_MOST_CHOICES // top_k} at a time"
        )


def fp8_block_scale_moe(
    routing_logits: Tensor,  # [T, experts] fp32, bf16 or fp16
    routing_bias: Tensor,  # [experts], likewise
    hidden_states: Tensor,  # [T, H] e4m3
    hidden_states_scale: Tensor,  # [H / 128, T] fp32
    gemm1_weights: Tensor,  # [local experts, 2 I, H] e4m3: the up projection, then the gate
    gemm1_weights_scale: Tensor,  # [local experts, 2 I / 128, H / 128] fp32
    gemm2_weights: Tensor,  # [local experts, H, I] e4m3
    gemm2_weights_scale: Tensor,  # [local experts, H / 128, I / 128] fp32
    local_expert_offset: int,
    routed_scaling_factor: float,
    output: Tensor | None = None,  # [T, H] bf16
    *,
    top_k: int = 8,
    n_group: int = 8,
    topk_group: int = 4,
) -> Tensor:
    """Route each token, and sum what its chosen experts on this device make of it. Returns `output`.

        s = sigmoid(routing_logits);  z = s + routing_bias
        keep the `topk_group` of `n_group` groups whose two largest z sum highest
        choose the `top_k` largest z in them;  w = routed_scaling_factor * s / sum(chosen s)
        up, gate = split(gemm1_weights[e] @ x)
        output = sum of w[e] * gemm2_weights[e] @ (up * silu(gate)), over the chosen local experts

    The local experts are those from `local_expert_offset` on. Of equal scores, the lower index wins.
    """
    expect("gemm2_weights", gemm2_weights, ("local experts", "hidden", "intermediate"), _FP8)
    (local, hidden, intermediate), device = gemm2_weights.shape, gemm2_weights.device
    sizes_fit = all(0 < size <= _MOST_CHANNELS and size % BLOCK == 0 for size in (hidden, intermediate))
    if not sizes_fit or not 0 < local <= _MOST_EXPERTS:
        raise ValueError(
            f"gemm2_weights has shape {list(gemm2_weights.shape)}; it must hold 1 to {_MOST_EXPERTS} "
            f"experts, whose sizes are multiples of {BLOCK} up to {_MOST_CHANNELS}"
        )
    across, inner = hidden // BLOCK, intermediate // BLOCK
    expect("hidden_states", hidden_states, ("tokens", hidden), _FP8, device)
    tokens = hidden_states.shape[0]
    expect("routing_logits", routing_logits, (tokens, "experts"), FLOATS, device)
    experts = routing_logits.shape[1]
    expect("routing_bias", routing_bias, (experts,), FLOATS, device)
    expect("hidden_states_scale", hidden_states_scale, (across, tokens), _FP32, device)
    expect_contiguous("gemm1_weights", gemm1_weights, (local, 2 * intermediate, hidden), _FP8, device)
    expect("gemm1_weights_scale", gemm1_weights_scale, (local, 2 * inner, across), _FP32, device)
    expect_contiguous("gemm2_weights", gemm2_weights, (local, hidden, intermediate), _FP8, device)
    expect("gemm2_weights_scale", gemm2_weights_scale, (local, across, inner), _FP32, device)
    integers = {
        "local_expert_offset": local_expert_offset,
        "top_k": top_k,
        "n_group": n_group,
        "topk_group": topk_group,
    }
    for name, number in integers.items():
        if not isinstance(number, int):  # reading a tensor would wait for the GPU
            raise TypeError(f"{name} must be an integer, not {type(number).__name__}")
    if not isinstance(routed_scaling_factor, int | float):
        raise TypeError(f"routed_scaling_factor must be a number, not {type(routed_scaling_factor).__name__}")
    _check_routing(tokens, experts, n_group, topk_group, top_k)
    if output is None:
        output = hidden_states.new_empty((tokens, hidden), dtype=torch.bfloat16)
    expect_contiguous("output", output, (tokens, hidden), _BF16, device)
    # Further out, no expert is local either, and this keeps the kernels' arithmetic within 32 bits.
    first_expert = max(-local, min(local_expert_offset, experts))
    _run(
        routing_logits, routing_bias, hidden_states, hidden_states_scale,
        gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale, output,
        first_expert, float(routed_scaling_factor), n_group, topk_group, top_k,
    )  # fmt: skip
    return output
