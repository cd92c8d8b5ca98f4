"""FlashInfer's `gdn_prefill`: the gated delta rule over packed sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...common.checks import FLOATS, INDICES, check_runnable, expect
from ...common.ops import mutating_op
from ..limits import check_heads
from .dispatch import launch
from .job import Checkpoints, Prefill

_WRITTEN = ("output", "output_state", "state_checkpoints")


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
    checkpoint_state_indices: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    use_affine_split: bool = False,
    _affine_split_count: int | None = None,
    batch_invariant: bool = False,
    train_states: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run the gated delta rule over packed sequences.

    q is [T, HQ, K], k [T, HK, K] and v [T, HV, V]. With H = max(HQ, HV), g and beta are [T, H] and states
    [N, H, V, K]. g is the factor that the state keeps per token, its log with gate_domain="log", or the raw
    projection with use_gate_in_kernel. With `state_indices` the states are pools: a read index outside the
    pool starts from zero, and a write index outside it writes nothing.

    Sequence n's j-th checkpoint goes to row `checkpoint_cu_starts[n] + j` of `state_checkpoints`, or to the
    row that `checkpoint_state_indices` holds there. One is taken whenever the sequence's tokens, with its
    `prefix_lens` before this call, come to a multiple of `checkpoint_every_n_tokens`.

    `backend`, `use_cp`, `use_affine_split`, `max_seqlen`, `cu_seqlens_cpu` and the private arguments help
    FlashInfer to choose a kernel, and change nothing here.

    Returns the output [T, H, V], and with `output_final_state` the state as well.
    """
    if batch_invariant or train_states is not None:
        raise NotImplementedError("batch_invariant=True and train_states are not supported; leave them out")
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
    every = checkpoint_every_n_tokens
    if every < 0 or every % 64:
        raise ValueError(f"checkpoint_every_n_tokens is {every}; it must be a multiple of 64, or 0 for none")
    if every and (state_checkpoints is None or checkpoint_cu_starts is None):
        raise ValueError("checkpoint_every_n_tokens needs state_checkpoints and checkpoint_cu_starts")
    for name, given in (
        ("state_checkpoints", state_checkpoints),
        ("checkpoint_cu_starts", checkpoint_cu_starts),
        ("checkpoint_state_indices", checkpoint_state_indices),
        ("prefix_lens", prefix_lens),
    ):
        if given is not None and not every:
            raise ValueError(f"{name} needs checkpoint_every_n_tokens")

    for name, given in (("q", q), ("k", k), ("v", v)):
        expect(name, given, ("tokens", "heads", "size"), FLOATS)
    tokens, query_heads, key_size = q.shape
    key_heads, value_heads, value_size = k.shape[1], v.shape[1], v.shape[2]
    check_heads(key_heads, value_heads, key_size, value_size)
    heads = max(query_heads, value_heads)
    if query_heads != key_heads and (key_heads != value_heads or query_heads != heads or heads % key_heads):
        raise ValueError(
            f"q, k and v have {query_heads}, {key_heads} and {value_heads} heads; "
            "k must have as many as q or v, and the other a multiple of that"
        )
    sequences = cu_seqlens.shape[0] - 1
    state_shape = (sequences if state_indices is None else "slots", heads, value_size, key_size)
    for name, tensor, shape, dtypes in (
        ("k", k, (tokens, key_heads, key_size), (q.dtype,)),
        ("v", v, (tokens, value_heads, value_size), (q.dtype,)),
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
        ("state_checkpoints", state_checkpoints, ("rows", *state_shape[1:]), FLOATS),
        ("checkpoint_cu_starts", checkpoint_cu_starts, ("N + 1",), INDICES),
        ("checkpoint_state_indices", checkpoint_state_indices, ("entries",), INDICES),
        ("prefix_lens", prefix_lens, (sequences,), INDICES),
    ):
        if tensor is not None:
            expect(name, tensor, shape, dtypes, q.device, written=name in _WRITTEN)
    if checkpoint_cu_starts is not None and not 0 <= checkpoint_cu_starts.shape[0] - sequences <= 1:
        raise ValueError(f"checkpoint_cu_starts must hold {sequences} or {sequences + 1} offsets")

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
        None if state_checkpoints is output_state else state_checkpoints, every, checkpoint_cu_starts,
        checkpoint_state_indices, prefix_lens,
    )  # fmt: skip
    return output if output_state is None else (output, output_state)


@mutating_op("prefill", mutates=("out", "target", "saved"))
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
    saved: Tensor | None,  # None: checkpoints, if any, go to `target`
    every: int,
    saved_starts: Tensor | None,
    saved_slots: Tensor | None,
    prefix_lens: Tensor | None,
) -> None:
    check_runnable(q.device)
    gates = (g, beta, A_log, dt_bias)
    states = (target if in_place else source, target, read_slots, write_slots)
    job = Prefill(q, k, v, out, cu_seqlens, scale, *gates, *states, g_is_log, beta_is_logit, normalise)
    saved = target if saved is None else saved
    if saved is not None and saved_starts is not None and len(saved):
        job = job._replace(checkpoints=Checkpoints(saved, every, saved_starts, saved_slots, prefix_lens))
    launch(job)
