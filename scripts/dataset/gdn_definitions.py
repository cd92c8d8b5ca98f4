"""Our definitions of the three Gated DeltaNet operators, as the JSON objects a dataset holds.

Names, axes, argument order and behaviour are FlashInfer-Bench's, so a solution runs on either dataset.
"""

from scripts.dataset.definition_parts import Json, const, tensor, var

DECODE = "gdn_decode_qk4_v8_d128_k_last"
PREFILL = "gdn_prefill_qk4_v8_d128_k_last"
MTP = "gdn_mtp_qk4_v8_d128_k_last"
KEY_HEADS, VALUE_HEADS, HEAD_SIZE = 4, 8, 128

_STEP = '''\
import torch


def prepare(q, k, v, A_log, a, dt_bias, b, scale):
    """Per-token operands in float32, with one scaled query and one key for each value head."""
    group = v.shape[-2] // k.shape[-2]
    q = q.float().repeat_interleave(group, dim=-2) * (scale or q.shape[-1] ** -0.5)
    k = k.float().repeat_interleave(group, dim=-2)
    rate = A_log.float().exp() * torch.nn.functional.softplus(a.float() + dt_bias.float())
    return q, k, v.float(), torch.exp(-rate), b.float().sigmoid()


def step(state, q, k, v, alpha, beta):
    """One token: decay the state [..., V, K], move what it stores under k towards v, and read it at q."""
    state = alpha[..., None, None] * state
    change = beta[..., None] * (v - (state * k[..., None, :]).sum(-1))
    state = state + change[..., None] * k[..., None, :]
    return (state * q[..., None, :]).sum(-1), state


@torch.no_grad()
'''

_DECODE_RUN = """\
def run(q, k, v, state, A_log, a, dt_bias, b, scale):
    if state is None:
        state = torch.zeros(len(v), *v.shape[2:], k.shape[-1], device=v.device)
    operands = prepare(q, k, v, A_log, a, dt_bias, b, scale)
    output, new_state = step(state.float(), *(x[:, 0] for x in operands))
    return output[:, None].to(torch.bfloat16), new_state
"""

_PREFILL_RUN = """\
def run(q, k, v, state, A_log, a, dt_bias, b, cu_seqlens, scale):
    operands = prepare(q, k, v, A_log, a, dt_bias, b, scale)
    bounds = cu_seqlens.tolist()
    output = torch.zeros(v.shape, dtype=torch.bfloat16, device=v.device)
    new_state = torch.zeros(len(bounds) - 1, *v.shape[1:], k.shape[-1], device=v.device)
    for i, (start, end) in enumerate(zip(bounds, bounds[1:])):
        if end <= start:
            continue  # An empty sequence ends with a zero state, whatever it started with.
        current = new_state[i] if state is None else state[i].float()
        for t in range(start, end):
            output[t], current = step(current, *(x[t] for x in operands))
        new_state[i] = current
    return output, new_state
"""

_MTP_RUN = """\
def run(q, k, v, initial_state, initial_state_indices, A_log, a, dt_bias, b, scale,
        intermediate_states_buffer=None):
    operands = prepare(q, k, v, A_log, a, dt_bias, b, scale)
    slots = initial_state_indices.long()
    output = torch.zeros(v.shape, dtype=torch.bfloat16, device=v.device)
    current = initial_state[slots].float()
    for t in range(v.shape[1]):
        output[:, t], current = step(current, *(x[:, t] for x in operands))
        if intermediate_states_buffer is not None:
            intermediate_states_buffer[slots, t] = current
    return output, initial_state.clone()
"""

_STATE_SHAPE = ["num_v_heads", "head_size", "head_size"]


def _definition(
    name: str,
    description: str,
    *,
    axes: Json,
    tokens: list[str],
    states: Json,
    last_inputs: Json,
    state_output: Json,
    constraints: list[str],
    run: str,
) -> Json:
    values = [*tokens, "num_v_heads", "head_size"]
    return {
        "name": name,
        "description": description,
        "op_type": "gdn",
        "tags": [f"stage:{name.split('_')[1]}", "layout:k-last"],
        "axes": {
            **axes,
            "num_q_heads": const(KEY_HEADS, "Query heads."),
            "num_k_heads": const(KEY_HEADS, "Key heads."),
            "num_v_heads": const(VALUE_HEADS, "Value heads; neighbours share a query and key head."),
            "head_size": const(HEAD_SIZE, "Channels of a query, key or value."),
        },
        "constraints": constraints,
        "inputs": {
            "q": tensor([*tokens, "num_q_heads", "head_size"], "bfloat16", "Queries, used as given."),
            "k": tensor([*tokens, "num_k_heads", "head_size"], "bfloat16", "Keys, stable at unit length."),
            "v": tensor(values, "bfloat16", "Values."),
            **states,
            "A_log": tensor(["num_v_heads"], "float32", "Log of each head's decay rate."),
            "a": tensor(values[:-1], "bfloat16", "The state keeps exp(-exp(A_log) softplus(a + dt_bias))."),
            "dt_bias": tensor(["num_v_heads"], "float32", "Each head's offset to a."),
            "b": tensor(values[:-1], "bfloat16", "Logit of the write strength beta."),
            **last_inputs,
        },
        "outputs": {"output": tensor(values, "bfloat16", "The state read at each query."), **state_output},
        "reference": _STEP + run,
    }


def definitions() -> list[Json]:
    scale = {"scale": tensor(None, "float32", "Multiplies the output; 0 means head_size ** -0.5.")}
    start = "State before the first token, key axis last; absent means zero."
    end = "State after the last token."
    by_request, by_sequence, by_slot = (
        [axis, *_STATE_SHAPE] for axis in ("batch_size", "num_seqs", "pool_size")
    )
    return [
        _definition(
            DECODE,
            "Gated DeltaNet decode: advance each request's state by one token.",
            axes={"batch_size": var("Requests."), "seq_len": const(1, "Tokens per request.")},
            tokens=["batch_size", "seq_len"],
            states={"state": tensor(by_request, "float32", start, optional=True)},
            last_inputs=scale,
            state_output={"new_state": tensor(by_request, "float32", end)},
            constraints=["num_k_heads == num_q_heads", "num_v_heads % num_k_heads == 0"],
            run=_DECODE_RUN,
        ),
        _definition(
            PREFILL,
            "Gated DeltaNet prefill: run packed sequences of any lengths, each from its own state.",
            axes={
                "total_seq_len": var("Tokens of all sequences together."),
                "num_seqs": var("Sequences."),
                "len_cu_seqlens": var("One more than the number of sequences."),
            },
            tokens=["total_seq_len"],
            states={"state": tensor(by_sequence, "float32", start, optional=True)},
            last_inputs={
                "cu_seqlens": tensor(["len_cu_seqlens"], "int64", "Each sequence's start, then the total."),
                **scale,
            },
            state_output={"new_state": tensor(by_sequence, "float32", f"{end} Zero for an empty sequence.")},
            constraints=["len_cu_seqlens == num_seqs + 1", "total_seq_len == cu_seqlens[-1].item()"],
            run=_PREFILL_RUN,
        ),
        _definition(
            MTP,
            "Gated DeltaNet verification: run each request's draft tokens and leave the state pool as it is.",
            axes={
                "batch_size": var("Requests."),
                "seq_len": var("Draft tokens per request."),
                "pool_size": var("Slots in the state pool."),
            },
            tokens=["batch_size", "seq_len"],
            states={
                "initial_state": tensor(by_slot, "float32", "The state pool, key axis last."),
                "initial_state_indices": tensor(["batch_size"], "int32", "Each request's own pool slot."),
            },
            last_inputs={
                **scale,
                "intermediate_states_buffer": tensor(
                    ["pool_size", "seq_len", *_STATE_SHAPE],
                    "float32",
                    "Written in place: the state after token t goes to [pool slot, t].",
                    optional=True,
                ),
            },
            state_output={"final_state": tensor(by_slot, "float32", "A copy of the unchanged pool.")},
            constraints=["seq_len > 1", "num_k_heads == num_q_heads", "num_v_heads % num_k_heads == 0"],
            run=_MTP_RUN,
        ),
    ]
