"""The entry for gdn_mtp_*_k_last, in destination-passing style."""

from torch import Tensor

from .decode.recurrent import advance


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None,
    intermediate_states_buffer: Tensor | None,
    output: Tensor,
    final_state: Tensor,
) -> None:
    """The definition files snapshots under the pool slot, where FlashInfer uses the batch row."""
    slot_per_token = initial_state_indices[:, None].expand(q.shape[:2])
    advance(
        q, k, v, A_log, a, dt_bias, b, scale or k.shape[-1] ** -0.5, output,
        source=initial_state, target=None, read_slots=initial_state_indices,
        snapshots=intermediate_states_buffer, snapshot_slots=slot_per_token,
    )  # fmt: skip
    final_state.copy_(initial_state)
