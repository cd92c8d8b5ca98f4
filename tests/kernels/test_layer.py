"""The whole layer, against the same steps in float64 and against transformers."""

from importlib import import_module
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

import gdn_oracle as oracle
from gdn_kernels import GatedDeltaNet, LayerCache

DEVICE = oracle.DEVICE
HIDDEN = 48
FEW = (1, 2) if DEVICE == "cuda" else (1, 1)  # The interpreter's cost is per head.
# Prefill multiplies on tensor cores, with 10-bit operands.
PREFILL_LIMIT, DECODE_LIMIT = 5e-3, 2e-5


def make_layer(heads=(1, 2), size=16, **options):
    torch.manual_seed(0)
    layer = GatedDeltaNet(HIDDEN, *heads, size, **options)
    layer.A_log.uniform_(-4, 0)
    layer.dt_bias.normal_()
    layer.norm_weight.uniform_(0.5, 1.5)
    return layer.to(DEVICE)


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def tokens(*shape, dtype=torch.float32):
    return torch.randn(*shape, HIDDEN).to(DEVICE, dtype)


def truth(layer, x, state=None):
    """One sequence from an empty history: outputs, final state and history.

    The projection and q, k, v are rounded where the layer stores them: a first token's output is
    proportional to q . k, which can cancel to less than that rounding.
    """
    width, channels = layer.conv_weight.shape
    keys, value_heads, size = layer.key_heads * layer.head_size, layer.value_heads, layer.value_size
    projected = (x.double() @ layer.in_proj.weight.double().T).to(x.dtype).double()
    raw, z, a, b = projected.split([channels, value_heads * size, value_heads, value_heads], dim=1)
    padded = F.pad(raw, (0, 0, width - 1, 0))
    mixed = F.silu(sum(padded[j : j + len(x)] * layer.conv_weight[j] for j in range(width)))
    q, k = mixed[:, : 2 * keys].unflatten(1, (2, -1, layer.head_size)).unbind(1)
    v = mixed[:, 2 * keys :].unflatten(1, (-1, size))
    q, k, v = (part.to(x.dtype).double() for part in (oracle.l2norm(q), oracle.l2norm(k), v))
    gates = oracle.gates(layer.A_log, a, layer.dt_bias, b)
    first = v.new_zeros(value_heads, size, layer.head_size) if state is None else state
    y, state = oracle.recurrence(q, k, v, *gates, first)
    y = F.rms_norm(y, (size,), layer.norm_weight.double(), layer.eps).flatten(1)
    y = y * (F.silu(z) if layer.gate == "silu" else z.sigmoid())
    return y @ layer.out_proj.weight.double().T, state, padded[len(x) :]


def used_cache(layer, slots):
    return LayerCache(*(part.normal_() for part in layer.new_cache(slots)))


def copy_of(cache):
    return LayerCache(*(part.clone() for part in cache))


def same(left, right):
    return all(torch.equal(*pair) for pair in zip(left, right, strict=True))


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, PREFILL_LIMIT),
        (
            {"gate": "sigmoid", "conv_width": 2, "eps": 1e-3, "heads": (1, 1), "size": 48, "value_size": 64},
            PREFILL_LIMIT,
        ),
        ({"dtype": torch.bfloat16, "size": 128, "heads": FEW}, 1.5e-2),
    ],
)
def test_prefill_of_packed_sequences_ignores_what_their_slots_held(options, limit):
    layer, lengths, slots = make_layer(**options), [2, 0, 37, 16], ints(4, 1, 0, 2)
    x, cache = tokens(sum(lengths), dtype=layer.conv_weight.dtype), layer.new_cache(5)
    for part in cache:
        part.fill_(torch.nan)
    output = layer(
        x, cache, ints(-1, -1, -1, -1), write_slots=slots, cu_seqlens=ints(0, *accumulate(lengths))
    )
    for slot, sequence, result in zip(slots, x.split(lengths), output.split(lengths), strict=True):
        for actual, expected in zip(
            (result, cache.state[slot], cache.history[slot]), truth(layer, sequence), strict=True
        ):
            assert oracle.relative_error(actual, expected) < limit
    assert all(part[3].isnan().all() for part in cache)


@pytest.mark.parametrize(
    ("steps", "options"), [((1, 2, 1), {}), ((18, 1), {"conv_width": 6, "gate": "sigmoid", "heads": (1, 1)})]
)
def test_decode_in_steps_of_any_length(steps, options):
    layer = make_layer(**options)
    x, cache, slots = tokens(2, sum(steps)), layer.new_cache(3), ints(2, 0)
    output = torch.cat([layer(part, cache, slots) for part in x.split(steps, dim=1)], dim=1)
    for row, slot in enumerate(slots):
        results = (output[row], cache.state[slot], cache.history[slot])
        for actual, expected in zip(results, truth(layer, x[row]), strict=True):
            assert oracle.relative_error(actual, expected) < DECODE_LIMIT


@pytest.mark.parametrize("size", [16, *[128] * (DEVICE == "cuda")])
@pytest.mark.parametrize("packed", [False, True])
def test_fp16_holds_a_zero_key_and_a_state_whose_output_it_cannot(packed, size):
    layer, x = make_layer((1, 1), size, dtype=torch.float16), tokens(3, dtype=torch.float16)
    x[0] = 0
    cache = layer.new_cache(1)
    cache.state.normal_(std=3e6)
    expected, state, _ = truth(layer, x, cache.state[0].clone())
    output = layer(x, cache, ints(0), cu_seqlens=ints(0, 3)) if packed else layer(x[None], cache, ints(0))[0]
    assert output.isfinite().all()
    assert oracle.relative_error(cache.state[0], state) < PREFILL_LIMIT
    assert oracle.relative_error(output, expected) < PREFILL_LIMIT


def test_prefill_in_parts_then_decode_equals_one_longer_prefill():
    layer, x = make_layer(FEW), tokens(40)
    cache = layer.new_cache(2)
    whole = layer(x, cache, ints(0), cu_seqlens=ints(0, 40))
    parts = [
        layer(part, cache, ints(1), cu_seqlens=ints(0, len(part))) for part in x[:37].split([20, 2, 0, 15])
    ]
    parts += [layer(token[None, None], cache, ints(1))[0] for token in x[37:]]
    assert oracle.relative_error(torch.cat(parts), whole) < PREFILL_LIMIT
    for part in cache:
        assert oracle.relative_error(part[1], part[0]) < PREFILL_LIMIT


def test_decode_padding_gives_zeros_and_writes_nothing_while_a_fork_copies_the_cache():
    layer = make_layer(FEW)
    cache = used_cache(layer, 4)
    before, in_place, x = copy_of(cache), copy_of(cache), tokens(3, 1)
    output = layer(x, cache, ints(-1, 4, 0), write_slots=ints(1, 2, 3))
    assert not output[:2].any()
    assert same((part[:3] for part in cache), (part[:3] for part in before))
    assert torch.equal(output, layer(x, in_place, ints(-1, -1, 0)))
    assert same((part[3] for part in cache), (part[0] for part in in_place))


@pytest.mark.parametrize("commit", [True, False])
def test_rollback_equals_never_having_run(commit):
    layer, slots = make_layer((1, 2) if commit else FEW), ints(2, 0, 3)
    cache, snapshots, draft = used_cache(layer, 4), layer.new_snapshots(4, 5), tokens(3, 4)
    accepted = ints(1, 4, 2 if commit else 0)

    expected = copy_of(cache)
    for row, count in enumerate(accepted.tolist()):
        if count:
            layer(draft[row : row + 1, :count], expected, slots[row : row + 1])
    layer(draft, cache, slots, write_slots=None if commit else ints(-1, -1, -1), snapshots=snapshots)
    assert oracle.relative_error(cache.state, expected.state) > 0.1
    layer.rollback(cache, slots, snapshots, accepted)
    for actual, wanted in zip(cache, expected, strict=True):
        assert oracle.relative_error(actual, wanted) < DECODE_LIMIT

    before = copy_of(cache)
    layer.rollback(cache, ints(-1, 4, 0, 1), snapshots, ints(1, 1, 6, -1))
    assert same(cache, before)


@pytest.mark.parametrize(
    ("model", "config", "name", "sizes"),
    [
        ("qwen3_next", "Qwen3NextConfig", "Qwen3NextGatedDeltaNet", (2, 4, 16, 32)),
        ("qwen3_5", "Qwen3_5TextConfig", "Qwen3_5GatedDeltaNet", (1, 2, 16, 16)),
        ("olmo_hybrid", "OlmoHybridConfig", "OlmoHybridGatedDeltaNet", (1, 1, 96, 192)),
    ],
)
def test_it_matches_transformers_on_random_weights(model, config, name, sizes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    fields = (
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
    )
    config = getattr(transformers, config)(
        hidden_size=HIDDEN, num_hidden_layers=4, rms_norm_eps=1e-4, **dict(zip(fields, sizes, strict=True))
    )
    theirs = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)(config, 0)
    theirs.requires_grad_(False).to(DEVICE)
    theirs.A_log.uniform_(-4, 0)
    theirs.dt_bias.normal_()
    getattr(theirs, "o_norm" if model == "olmo_hybrid" else "norm").weight.uniform_(0.5, 1.5)
    layer, x = GatedDeltaNet.from_transformers(theirs), tokens(1, 14)
    assert layer.allow_neg_eigval == (model == "olmo_hybrid")
    cache = layer.new_cache(1)
    ours = [layer(x[0, :12], cache, ints(0), cu_seqlens=ints(0, 12)), layer(x[:, 12:], cache, ints(0))[0]]
    assert oracle.relative_error(torch.cat(ours), theirs(x)[0]) < PREFILL_LIMIT

    weights = theirs.state_dict()
    with pytest.raises(ValueError, match=r"proj\w*\.weight has shape"):
        make_layer(size=64).load_transformers_weights(weights)
    with pytest.raises(ValueError, match="with no prefix"):
        layer.load_transformers_weights({f"linear_attn.{name}": weight for name, weight in weights.items()})


def test_wrong_arguments_raise_and_leave_the_cache_alone():
    layer = make_layer()
    cache, x = layer.new_cache(2), tokens(2, 2)
    packed = {"x": x[0], "cu_seqlens": ints(0, 1, 2)}
    cases = {
        "without cu_seqlens": {"x": x[0]},
        "slots has shape": {"slots": ints(0)},
        "cu_seqlens has shape": packed | {"cu_seqlens": ints(0, 2)},
        r"new_snapshots\(2, 2\)": {"snapshots": layer.new_snapshots(2, 1)},
        "snapshots are for decode": packed | {"snapshots": layer.new_snapshots(2, 2)},
        "cache.history has shape": {"cache": LayerCache(cache.state, cache.history[:1])},
        "written 2 times": packed | {"slots": ints(-1, -1), "write_slots": ints(1, 1), "check_indices": True},
    }
    for message, change in cases.items():
        with pytest.raises(ValueError, match=message):
            layer(**{"x": x, "cache": cache, "slots": ints(0, 1)} | change)
    assert same(cache, layer.new_cache(2))
    with pytest.raises(ValueError, match="gate is 'relu'"):
        make_layer(gate="relu")
