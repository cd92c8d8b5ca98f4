"""FlashInfer's `gdn_decode`: decode and multi-token verification on a state pool."""

import warnings

from torch import Tensor, compiler

from ...common.checks import FLOATS, expect
from ..limits import STATES
from .pooled import check_and_run


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
    *,
    check_indices: bool = False,
) -> tuple[Tensor, Tensor]:
    """Advance each request by its tokens, in place. Returns the output and the state tensor it was given.

    q, k are [B, T, H, K]; v and the output [B, T, HV, V]; a, b [B, T, HV]; A_log, dt_bias [HV]. Pass either
    `state` [B, HV, V, K], or the pool `initial_state` [P, HV, V, K] with `initial_state_indices` [B].

    A read index outside the pool marks padding: zero output, no write. `output_state_indices` default to
    the read indices, and one outside the pool skips the write. `intermediate_states_buffer`
    [>= B, >= T, HV, V, K] receives the state after each token, by batch row. `check_indices` waits for the
    GPU and raises on slots that are past the pool, written twice, or written while another request reads.
    `backend` chooses among FlashInfer's kernels, and changes nothing here.
    """
    if (initial_state is None) != (initial_state_indices is None):
        raise ValueError("pass initial_state and initial_state_indices together")
    pool = state if initial_state is None else initial_state
    if pool is None or (state is not None and state is not pool):
        raise ValueError("pass either state, or state=None with the pool as initial_state")
    if output_state_indices is not None and initial_state is None:
        raise ValueError("output_state_indices needs a pool: pass initial_state and initial_state_indices")
    output = check_and_run(
        q, k, v, A_log, a, dt_bias, b, scale, output, pool, initial_state_indices, output_state_indices,
        intermediate_states_buffer, None, use_qk_l2norm, not disable_state_update, check_indices,
    )  # fmt: skip
    return output, pool


def gated_delta_rule_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`gated_delta_rule_decode_pretranspose` for a `state` stored [B, HV, K, V]."""
    expect("q", q, ("B", "T", "H", "K"), FLOATS)
    expect("v", v, ("B", "T", "HV", "V"), FLOATS)
    expect("state", state, (q.shape[0], v.shape[2], q.shape[3], v.shape[3]), STATES)
    output, _ = gated_delta_rule_decode_pretranspose(
        q, k, v, state.mT, A_log, a, dt_bias, b, scale, output, use_qk_l2norm
    )
    return output, state


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    verify_parents: Tensor | None = None,
    *,
    check_indices: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run each request's draft tokens from its pool slot. Returns the output and the pool.

    Arguments are as for `gated_delta_rule_decode_pretranspose`. `ssm_state_indices` [B, T] sends the state
    after each token to a pool slot, in place of the final write. `disable_state_update` left out warns and
    means True, as in FlashInfer 0.7.
    """
    replay = (replayssm_rawv, replayssm_rawk, replayssm_g, replayssm_beta, verify_parents)
    if cache_replayssm or any(tensor is not None for tensor in replay):
        raise NotImplementedError("cache_replayssm, replayssm_* and verify_parents are not supported")
    if initial_state_indices is None:
        raise TypeError("initial_state_indices must be a tensor, not None")
    if disable_state_update is None:
        if not compiler.is_compiling():
            warnings.warn("disable_state_update was left out and means True; pass it", stacklevel=2)
        disable_state_update = True
    if ssm_state_indices is not None and output_state_indices is not None:
        raise ValueError("ssm_state_indices says where every state goes; leave output_state_indices out")
    output = check_and_run(
        q, k, v, A_log, a, dt_bias, b, scale, output, initial_state, initial_state_indices,
        output_state_indices, intermediate_states_buffer, ssm_state_indices, use_qk_l2norm,
        not disable_state_update, check_indices,
    )  # fmt: skip
    return output, initial_state
