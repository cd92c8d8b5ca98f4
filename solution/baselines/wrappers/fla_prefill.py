"""flash-linear-attention's chunked kernels, with the gates fused and the chunk table built on the device."""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from .replay import FastestGraph


def _prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    cu_seqlens: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    # The table takes some twenty small launches, and one sequence needs none.
    count = len(cu_seqlens) - 1
    packing = {"cu_seqlens": cu_seqlens, "use_graph": True, "max_num_seqs": count} if count > 1 else {}
    output, new_state = chunk_gated_delta_rule(
        q[None], k[None], v[None], g=a[None], beta=b[None], A_log=A_log, dt_bias=dt_bias, scale=scale or None,
        initial_state=state, output_final_state=True, state_v_first=True,
        use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True, **packing,
    )  # fmt: skip
    return output[0], new_state


_graph = FastestGraph(_prefill)


def run(*inputs: Tensor | float) -> tuple[Tensor, Tensor]:
    return _graph(*inputs)
