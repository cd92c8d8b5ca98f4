"""Decode and multi-token verification on a state pool, with FlashInfer's names and argument order."""

import warnings

import torch
from torch import Tensor

from ..common.checks import FLOATS, INDICES, check_runnable, expect
from ..common.ops import mutating_op
from . import projected
from .limits import STATES, check_heads, check_slots
from .recurrent import advance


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
    """
    if backend != "auto":
        raise NotImplementedError(f"backend={backend!r} names one of FlashInfer's kernels; leave it out")
    if (initial_state is None) != (initial_state_indices is None):
        raise ValueError("pass initial_state and initial_state_indices together")
    pool = state if initial_state is None else initial_state
    if pool is None or (state is not None and state is not pool):
        raise ValueError("pass either state, or state=None with the pool as initial_state")
    if output_state_indices is not None and initial_state is None:
        raise ValueError("output_state_indices needs a pool: pass initial_state and initial_state_indices")
    output = _check_and_run(
        q, k, v, A_log, a, dt_bias, b, scale, output, pool, initial_state_indices, output_state_indices,
        intermediate_states_buffer, None, use_qk_l2norm, not disable_state_update, check_indices,
    )  # fmt: skip
    return output, pool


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
        if not torch.compiler.is_compiling():
            warnings.warn("disable_state_update was left out and means True; pass it", stacklevel=2)
        disable_state_update = True
    if ssm_state_indices is not None and (
        disable_state_update or intermediate_states_buffer is not None or output_state_indices is not None
    ):
        raise ValueError(
            "ssm_state_indices says where every state goes: it needs disable_state_update=False, "
            "and neither intermediate_states_buffer nor output_state_indices"
        )
    output = _check_and_run(
        q, k, v, A_log, a, dt_bias, b, scale, output, initial_state, initial_state_indices,
        output_state_indices, intermediate_states_buffer, ssm_state_indices, use_qk_l2norm,
        not disable_state_update, check_indices,
    )  # fmt: skip
    return output, initial_state


def _check_and_run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None,
    output: Tensor | None,
    pool: Tensor,
    reads: Tensor | None,
    writes: Tensor | None,
    snapshots: Tensor | None,
    token_slots: Tensor | None,
    normalise: bool,
    update: bool,
    check_indices: bool,
) -> Tensor:
    expect("q", q, ("B", "T", "H", "K"), FLOATS)
    batch, tokens, key_heads, key_size = q.shape
    device = q.device
    expect("k", k, q.shape, (q.dtype,), device)
    expect("v", v, (batch, tokens, "HV", "V"), (q.dtype,), device)
    value_heads, value_size = v.shape[2:]
    check_heads(key_heads, value_heads, key_size, value_size)
    if tokens < 1:
        raise ValueError("q has no tokens; every request needs at least one")
    for name, tensor in (("a", a), ("b", b)):
        expect(name, tensor, v.shape[:3], FLOATS, device)
    for name, tensor in (("A_log", A_log), ("dt_bias", dt_bias)):
        expect(name, tensor, (value_heads,), FLOATS, device)

    state_shape = (value_heads, value_size, key_size)
    if reads is None:
        expect("state", pool, (batch, *state_shape), STATES, device, written=update)
    else:
        expect("initial_state", pool, ("P", *state_shape), STATES, device, written=update)
        expect("initial_state_indices", reads, (batch,), INDICES, device)
    if writes is not None:
        expect("output_state_indices", writes, (batch,), INDICES, device)
    if token_slots is not None:
        expect("ssm_state_indices", token_slots, (batch, tokens), INDICES, device)
    if snapshots is not None:
        name = "intermediate_states_buffer"
        expect(name, snapshots, (">=B", ">=T", *state_shape), (pool.dtype,), device, written=True)
        if snapshots.shape[0] < batch or snapshots.shape[1] < tokens:
            raise ValueError(
                f"{name} has shape {list(snapshots.shape)}; it needs {batch} rows of {tokens} tokens"
            )
    if output is None:
        output = torch.empty(v.shape, dtype=q.dtype, device=device)
    else:
        expect("output", output, v.shape, FLOATS, device, written=True)

    _advance_pool(
        q, k, v, A_log, a, dt_bias, b, key_size**-0.5 if scale is None else float(scale), output, pool,
        reads, writes, snapshots, token_slots, normalise, update, check_indices,
    )  # fmt: skip
    return output


@mutating_op("advance_pool", mutates=("output", "pool", "snapshots"))
def _advance_pool(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float,
    output: Tensor,
    pool: Tensor,
    reads: Tensor | None,
    writes: Tensor | None,
    snapshots: Tensor | None,
    token_slots: Tensor | None,
    normalise: bool,
    update: bool,
    check_indices: bool,
) -> None:
    check_runnable(q.device)
    target = pool if update else None
    if token_slots is not None:
        # The pool itself is the snapshot buffer, with every token of a row at the same place.
        snapshots, target = pool[:, None].expand(-1, q.shape[1], -1, -1, -1), None
    if check_indices and reads is not None:
        final_slots = reads if writes is None else writes
        check_slots(len(pool), reads, token_slots if target is None else final_slots)
    common = (q, k, v, A_log, a, dt_bias, b, scale, output, pool)
    if target is None and snapshots is None and projected.suits(v):
        projected.read(*common, reads, normalise)
    else:
        advance(*common, target, reads, writes, snapshots, token_slots, normalise)
