"""The contest entry for moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_*, of any sizes."""

from torch import Tensor

from .api import fp8_block_scale_moe


# The official builder refuses further parameters, even those with a default.
def run(
    routing_logits: Tensor,
    routing_bias: Tensor,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    local_expert_offset: int,
    routed_scaling_factor: float,
    output: Tensor,
) -> None:
    fp8_block_scale_moe(
        routing_logits, routing_bias, hidden_states, hidden_states_scale,
        gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale,
        local_expert_offset, routed_scaling_factor, output,
    )  # fmt: skip
