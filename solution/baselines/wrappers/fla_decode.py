"""flash-linear-attention's recurrent kernel, with the gates fused: one launch."""

from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
from torch import Tensor


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    return fused_recurrent_gated_delta_rule(
        q, k, v, g=a, beta=b, A_log=A_log, dt_bias=dt_bias, scale=scale or None, initial_state=state,
        output_final_state=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True, state_v_first=True,
    )  # fmt: skip
