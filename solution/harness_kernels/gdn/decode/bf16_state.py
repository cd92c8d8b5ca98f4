"""FlashInfer's `gdn_kernels.gdn_decode_bf16_state`: the calls of `gdn_decode`, with other arguments."""

from torch import Tensor

from .pooled import check_and_run


def gated_delta_rule(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    q: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    b: Tensor | None = None,
    initial_state_source: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    output: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    scale: float | None = None,
) -> Tensor:
    """Advance each request's slot of the pool `initial_state_source`, in place. Returns the output."""
    return gated_delta_rule_mtp(
        A_log, a, dt_bias, softplus_beta, softplus_threshold, q, k, v, b,
        initial_state_source, initial_state_indices, output_state_indices,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, scale=scale, output=output,
    )  # fmt: skip


def gated_delta_rule_mtp(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    q: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    b: Tensor | None = None,
    initial_state_source: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    accepted_steps: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    scale: float | None = None,
    output: Tensor | None = None,
    disable_output: bool = False,
    recovery_steps: int = 0,
) -> Tensor:
    """Run each request's tokens from its slot of the pool `initial_state_source`. Returns every output.

    The pool gets the state after token `accepted_steps[i]`, counted from 0, and no later state is written
    anywhere; -1 accepts none. Without those, it gets the state after `recovery_steps` tokens, or after all.
    `disable_output` leaves a given `output` as it is. The rest is as in `gdn_decode`.
    """
    if softplus_beta != 1 or softplus_threshold < 20:  # from 20 up, softplus(x) is x in fp32
        raise NotImplementedError("softplus_beta must be 1, and softplus_threshold at least 20")
    if q is None or k is None or v is None or b is None:
        raise TypeError("pass q, k, v and b")
    if initial_state_source is None or initial_state_indices is None:
        raise TypeError("pass the pool as initial_state_source, and its slots as initial_state_indices")
    if recovery_steps and (disable_state_update or ssm_state_indices is not None):
        raise ValueError("recovery_steps needs disable_state_update=False, and no ssm_state_indices")
    result = check_and_run(
        q, k, v, A_log, a, dt_bias, b, scale, None if disable_output else output, initial_state_source,
        initial_state_indices, output_state_indices, intermediate_states_buffer, ssm_state_indices,
        use_qk_l2norm_in_kernel, not disable_state_update, False, recovery_steps, accepted_steps,
        "initial_state_source",
    )  # fmt: skip
    return result if output is None else output
