"""Prefill with the signature of FlashInfer's `chunk_gated_delta_rule`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.checks import FLOATS, INDICES, check_runnable, expect
from ..common.ops import mutating_op
from .limits import check_heads
from .prefill import launch
from .prefill_job import Prefill

_HEAD_SIZES = (16, 32, 64, 128)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: str | bool = "auto",
    state_indices: Tensor | None = None,
    _cp_chunk_len: int | None = None,
    backend: str = "auto",
    max_seqlen: int | None = None,
    *,
    gate_domain: str = "linear",
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_is_logit: bool = False,
    cu_seqlens_cpu: Sequence[int] | Tensor | None = None,
    output_state_indices: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run the gated delta rule over packed sequences.

    q and k are [T, HK, K], v is [T, HV, V], g and beta are [T, HV], and states are [N, HV, V, K]. g is the
    factor that the state keeps per token, its log with gate_domain="log", or the raw projection with
    use_gate_in_kernel. With `state_indices` the states are pools: a read index outside the pool starts from
    zero, and a write index outside it writes nothing. `max_seqlen` and `cu_seqlens_cpu` are hints that no
    result depends on, and these kernels need neither.

    Returns the output [T, HV, V], and with `output_final_state` the state as well.
    """
    unsupported = {
        "state_checkpoints": state_checkpoints is not None,
        "checkpoint_cu_starts": checkpoint_cu_starts is not None,
        "checkpoint_every_n_tokens": checkpoint_every_n_tokens != 0,
        "use_cp": use_cp not in ("auto", False),
        "_cp_chunk_len": _cp_chunk_len is not None,
        "backend": backend != "auto",
    }
    for name, given in unsupported.items():
        if given:
            raise NotImplementedError(f"chunk_gated_delta_rule does not support {name}; leave it out")
    if cu_seqlens is None or cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError("cu_seqlens must hold the N + 1 offsets of the sequences; for one, pass [0, T]")
    if gate_domain not in ("linear", "log"):
        raise ValueError(f'gate_domain must be "linear" or "log", not {gate_domain!r}')
    if use_gate_in_kernel and (g is None or A_log is None or dt_bias is None):
        raise ValueError("use_gate_in_kernel needs g, A_log and dt_bias")
    if not use_gate_in_kernel and (A_log is not None or dt_bias is not None):
        raise ValueError("A_log and dt_bias need use_gate_in_kernel=True")
    if beta_is_logit and beta is None:
        raise ValueError("beta_is_logit needs beta")
    if output_state is not None and not output_final_state:
        raise ValueError("output_state needs output_final_state=True")
    if state_indices is not None and output_final_state and output_state is None:
        raise ValueError("state_indices needs the pool to write as output_state; it may be initial_state")
    if output_state_indices is not None and (state_indices is None or output_state is None):
        raise ValueError("output_state_indices needs state_indices and output_state")

    if q.ndim != 3 or v.ndim != 3:
        raise ValueError(f"q and v must be [tokens, heads, size], not {list(q.shape)} and {list(v.shape)}")
    tokens, key_heads, key_size = q.shape
    _, heads, value_size = v.shape
    check_heads(key_heads, heads, key_size, value_size, supported=_HEAD_SIZES)
    sequences = cu_seqlens.shape[0] - 1
    state_shape = (sequences if state_indices is None else "slots", heads, value_size, key_size)
    for name, tensor, shape, dtypes in (
        ("q", q, (tokens, key_heads, key_size), FLOATS),
        ("k", k, (tokens, key_heads, key_size), (q.dtype,)),
        ("v", v, (tokens, heads, value_size), (q.dtype,)),
        ("output", output, (tokens, heads, value_size), (q.dtype,)),
        ("g", g, (tokens, heads), FLOATS),
        ("beta", beta, (tokens, heads), FLOATS),
        ("A_log", A_log, (heads,), FLOATS),
        ("dt_bias", dt_bias, (heads,), FLOATS),
        ("initial_state", initial_state, state_shape, FLOATS),
        ("output_state", output_state, state_shape, FLOATS),
        ("cu_seqlens", cu_seqlens, (sequences + 1,), INDICES),
        ("state_indices", state_indices, (sequences,), INDICES),
        ("output_state_indices", output_state_indices, (sequences,), INDICES),
    ):
        if tensor is not None:
            expect(name, tensor, shape, dtypes, q.device, written=name in ("output", "output_state"))

    if output is None:
        output = v.new_empty((tokens, heads, value_size))
    if output_final_state and output_state is None:
        output_state = v.new_empty((sequences, heads, value_size, key_size), dtype=torch.float32)
    in_place = output_state is not None and output_state is initial_state
    _prefill(
        q, k, v, output, cu_seqlens, float(scale or key_size**-0.5), g, beta, A_log, dt_bias,
        None if in_place else initial_state, output_state, state_indices,
        state_indices if output_state_indices is None else output_state_indices,
        gate_domain == "log", beta_is_logit, use_qk_l2norm_in_kernel, in_place,
    )  # fmt: skip
    return output if output_state is None else (output, output_state)


@mutating_op("prefill", mutates=("out", "target"))
def _prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    g: Tensor | None,
    beta: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    source: Tensor | None,
    target: Tensor | None,
    read_slots: Tensor | None,
    write_slots: Tensor | None,
    g_is_log: bool,
    beta_is_logit: bool,
    normalise: bool,
    in_place: bool,
) -> None:
    check_runnable(q.device)
    gates = (g, beta, A_log, dt_bias)
    states = (target if in_place else source, target, read_slots, write_slots)
    launch(Prefill(q, k, v, out, cu_seqlens, scale, *gates, *states, g_is_log, beta_is_logit, normalise))
