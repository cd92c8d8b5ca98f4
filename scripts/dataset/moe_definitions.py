"""Our definition of DeepSeek-V3's FP8 mixture of experts, at the contest's sizes and scaled down for a CPU.

Names, axes, argument order and behaviour are FlashInfer-Bench's, so a solution runs on either dataset.
"""

from harness.schema.contest import MOE, SMALL_MOE
from scripts.dataset.definition_parts import Json, const, tensor, var

EXPERTS, BLOCK = 256, 128
SIZES = {MOE: (32, 7168, 2048), SMALL_MOE: (4, 256, 128)}  # local experts, hidden, intermediate

_REFERENCE = """\
import torch

TOP_K, GROUPS, KEPT_GROUPS = 8, 8, 4
BLOCK = 128


def route(logits, bias):
    \"\"\"[tokens, TOP_K] each: the chosen experts and their shares. The bias only sways the choice.\"\"\"
    scores = logits.sigmoid()
    ranks = (scores + bias.float()).unflatten(1, (GROUPS, -1))
    kept = ranks.topk(2).values.sum(dim=2).topk(KEPT_GROUPS).indices
    barred = torch.full_like(ranks[:, :, 0], -torch.inf).scatter(1, kept, 0.0)
    chosen = (ranks + barred[:, :, None]).flatten(1).topk(TOP_K).indices
    shares = scores.gather(1, chosen)
    return chosen, shares / (shares.sum(dim=1, keepdim=True) + 1e-20)


def dequantized(weights, scales):
    blocks = weights.float().view(len(scales), BLOCK, -1, BLOCK)
    return (blocks * scales[:, None, :, None]).view(weights.shape)


@torch.no_grad()
def run(
    routing_logits,
    routing_bias,
    hidden_states,
    hidden_states_scale,
    gemm1_weights,
    gemm1_weights_scale,
    gemm2_weights,
    gemm2_weights_scale,
    local_expert_offset,
    routed_scaling_factor,
):
    chosen, shares = route(routing_logits, routing_bias)
    x = (hidden_states.float().unflatten(1, (-1, BLOCK)) * hidden_states_scale.T[:, :, None]).flatten(1)
    output = torch.zeros_like(x)
    for expert in range(len(gemm1_weights)):
        tokens, slots = (chosen == local_expert_offset + expert).nonzero(as_tuple=True)
        if len(tokens):
            first = dequantized(gemm1_weights[expert], gemm1_weights_scale[expert])
            second = dequantized(gemm2_weights[expert], gemm2_weights_scale[expert])
            up, gate = (x[tokens] @ first.T).chunk(2, dim=1)
            y = (up * torch.nn.functional.silu(gate)) @ second.T
            output[tokens] += routed_scaling_factor * shares[tokens, slots, None] * y
    return output.bfloat16()
"""


def _definition(name: str, local: int, hidden: int, inner: int) -> Json:
    fp8, experts = "float8_e4m3fn", "num_local_experts"
    return {
        "name": name,
        "description": "Routes each token to 8 of 256 experts, and sums the local ones' SwiGLU layers.",
        "op_type": "moe",
        "tags": ["model:deepseek-v3", "quantization:float8_e4m3fn"],
        "axes": {
            "seq_len": var("Tokens."),
            "num_experts": const(EXPERTS, "Experts on all devices, in 8 groups of which 4 are kept."),
            experts: const(local, "Experts on this device."),
            "hidden_size": const(hidden, "Channels of a token."),
            "intermediate_size": const(inner, "Channels inside an expert."),
            "gemm1_out_size": const(2 * inner, "The up projection's rows, and then the gate's."),
            "num_hidden_blocks": const(hidden // BLOCK, "hidden_size / 128."),
            "num_intermediate_blocks": const(inner // BLOCK, "intermediate_size / 128."),
            "num_gemm1_out_blocks": const(2 * inner // BLOCK, "gemm1_out_size / 128."),
        },
        "inputs": {
            "routing_logits": tensor(["seq_len", "num_experts"], "float32", "A score is their sigmoid."),
            "routing_bias": tensor(["num_experts"], "bfloat16", "Added to scores, for the choice alone."),
            "hidden_states": tensor(["seq_len", "hidden_size"], fp8, "The tokens."),
            "hidden_states_scale": tensor(
                ["num_hidden_blocks", "seq_len"], "float32", "For each 128 channels; the token axis is last."
            ),
            "gemm1_weights": tensor([experts, "gemm1_out_size", "hidden_size"], fp8, "Up, then gate."),
            "gemm1_weights_scale": tensor(
                [experts, "num_gemm1_out_blocks", "num_hidden_blocks"], "float32", "For each 128 x 128."
            ),
            "gemm2_weights": tensor([experts, "hidden_size", "intermediate_size"], fp8, "Down."),
            "gemm2_weights_scale": tensor(
                [experts, "num_hidden_blocks", "num_intermediate_blocks"], "float32", "For each 128 x 128."
            ),
            "local_expert_offset": tensor(None, "int32", "The first local expert's number."),
            "routed_scaling_factor": tensor(None, "float32", "Multiplies the output."),
        },
        "outputs": {
            "output": tensor(["seq_len", "hidden_size"], "bfloat16", "Zeros where no local expert is chosen.")
        },
        "reference": _REFERENCE,
    }


def definitions() -> list[Json]:
    return [_definition(name, *sizes) for name, sizes in SIZES.items()]
