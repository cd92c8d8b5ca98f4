"""What every decode and verification call shares: its checks, its operator and the choice of kernel."""

import torch
from torch import Tensor

from ...common.checks import FLOATS, INDICES, check_runnable, expect
from ...common.ops import mutating_op
from ..limits import STATES, check_heads, check_slots
from . import projected
from .recurrent import advance


def check_and_run(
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
    kept: int = 0,
    last_kept: Tensor | None = None,
    pool_name: str = "initial_state",
) -> Tensor:
    """Errors call the arguments what FlashInfer does."""
    if token_slots is not None and (not update or snapshots is not None):
        raise ValueError(
            "ssm_state_indices sends every state to the pool: it needs disable_state_update=False, "
            "and no intermediate_states_buffer"
        )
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
        expect(pool_name, pool, ("P", *state_shape), STATES, device, written=update)
        expect("initial_state_indices", reads, (batch,), INDICES, device)
    if writes is not None:
        expect("output_state_indices", writes, (batch,), INDICES, device)
    if token_slots is not None:
        expect("ssm_state_indices", token_slots, (batch, tokens), INDICES, device)
    if last_kept is not None:
        expect("accepted_steps", last_kept, (batch,), INDICES, device)
    if not 0 <= kept <= tokens:
        raise ValueError(f"recovery_steps is {kept}; it must be from 0 to the {tokens} tokens")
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
        reads, writes, snapshots, token_slots, normalise, update, check_indices, kept, last_kept,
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
    kept: int,
    last_kept: Tensor | None,
) -> None:
    check_runnable(q.device)
    target = pool if update else None
    if token_slots is not None:
        # The pool itself is the snapshot buffer, with every token of a row at the same place.
        snapshots = pool[:, None].expand(-1, q.shape[1], -1, -1, -1)
        target = None if writes is None else pool
    if check_indices and reads is not None:
        written = [] if token_slots is None else [token_slots]
        if target is not None:
            written.append((reads if writes is None else writes)[:, None])
        check_slots(len(pool), reads, torch.cat(written, 1) if written else None)
    common = (q, k, v, A_log, a, dt_bias, b, scale, output, pool)
    if target is None and snapshots is None and projected.suits(v):
        projected.read(*common, reads, normalise)
    else:
        advance(
            *common, target, reads, writes, snapshots, token_slots, normalise, kept=kept, last_kept=last_kept
        )
