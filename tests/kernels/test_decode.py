"""Decode and verification on a state pool, against the float64 recurrence."""

import pytest
import torch
import torch.nn.functional as F

import gdn_oracle as oracle
from gdn_kernels import gated_delta_rule_decode, gated_delta_rule_decode_pretranspose, gated_delta_rule_mtp
from gdn_kernels import gdn_kernels as pooled
from harness_kernels.gdn.decode import recurrent
from harness_kernels.gdn.tiling import Tiling

DEVICE = oracle.DEVICE
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# One rounding to the type, with a margin. fp32 allows for a few dozen operations.
LIMITS = {BF16: 3e-3, FP16: 4e-4, FP32: 1e-5}


def small(batch, tokens, slots, **options):
    return oracle.make_inputs((batch, tokens), slots, **{"heads": (1, 2), "dim": 32, "keys": "raw"} | options)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def decode(x, reads, **options):
    arguments = vars(x) | {"state": None, "initial_state": x.state, "initial_state_indices": reads}
    return gated_delta_rule_decode_pretranspose(**arguments | options)[0]


def verify(x, reads, **options):
    return gated_delta_rule_mtp(x.q, x.k, x.v, x.state, reads, x.A_log, x.a, x.dt_bias, x.b, **options)[0]


def verify_pool(x, reads, call=pooled.gated_delta_rule_mtp, **options):
    arguments = vars(x) | {"initial_state_source": x.state, "initial_state_indices": reads} | options
    del arguments["state"]
    return call(**arguments)


def truth(x, reads, **options):
    """Outputs and per-token states; rows whose slot is outside the pool mean nothing."""
    states = x.state[reads.long().clamp(0, len(x.state) - 1)]
    return oracle.decode(**vars(x) | {"state": states}, **{"normalise": True} | options)


def assert_close(actual, expected, limit=None):
    assert oracle.relative_error(actual, expected) < (limit or LIMITS[actual.dtype])


@pytest.mark.parametrize("state_dtype", [FP32, BF16])
@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "decay", "index_dtype"),
    [
        (BF16, (2, 4), 128, "mixed", torch.int32),
        (FP16, (2, 6), 64, "weak", torch.int64),
        (FP32, (3, 3), 16, "strong", torch.int32),
        (BF16, (1, 1), 256, "mixed", torch.int64),
    ],
)
def test_pooled_decode_updates_its_slots_and_no_others(dtype, heads, dim, decay, index_dtype, state_dtype):
    x = small(2, 1, 4, heads=heads, dim=dim, dtype=dtype, decay=decay, state_dtype=state_dtype)
    reads, before = ints([3, 1], index_dtype), x.state.clone()
    expected, states = truth(x, reads)
    output = decode(x, reads, backend="flashinfer")
    assert output.dtype == dtype
    assert_close(output, expected)
    assert_close(x.state[reads], states[:, 0])
    assert torch.equal(x.state[::2], before[::2])


def test_a_plain_state_is_updated_in_place_and_the_given_output_is_filled():
    x = small(2, 1, 2, keys="unit")
    expected, states = oracle.decode(**vars(x), scale=0.5)
    given = torch.full_like(x.v, torch.nan, dtype=FP32)
    output, state = gated_delta_rule_decode_pretranspose(*vars(x).values(), 0.5, given, False)
    assert output is given
    assert state is x.state
    assert_close(output, expected)
    assert_close(state, states[:, 0])


def test_a_state_stored_keys_first():
    x = small(2, 1, 2, dim=48, value_dim=32)
    expected, states = truth(x, ints([0, 1]))
    with pytest.raises(ValueError, match=r"it must be \[2, 2, 48, 32\]"):
        gated_delta_rule_decode(**vars(x))
    x.state = x.state.mT.contiguous()
    output, state = gated_delta_rule_decode(**vars(x), backend="cake_gdn")
    assert state is x.state
    assert_close(output, expected)
    assert_close(state.mT, states[:, 0])


@pytest.mark.parametrize(
    ("key_size", "value_size", "state_dtype"),
    [
        (64, 16, FP32),
        (96, 192, BF16),
        (240, 48, FP32),
        *[(80, 112, BF16), (144, 256, FP32)] * (DEVICE == "cuda"),
    ],
)
def test_head_sizes_are_multiples_of_16_and_nothing_beside_a_head_is_touched(
    key_size, value_size, state_dtype
):
    x = small(1, 2, 1, heads=(1, 1), dim=key_size, value_dim=value_size, state_dtype=state_dtype)
    framed = {name: F.pad(getattr(x, name), (0, 16), value=torch.nan) for name in ("q", "k", "state")}
    x.q, x.k, x.state = (tensor[..., :-16] for tensor in framed.values())
    buffer = torch.full_like(framed["state"][:, None].expand(-1, 2, -1, -1, -1), torch.nan)
    framed["state"][..., -16:], buffer[..., -16:] = torch.inf, torch.inf
    expected, states = truth(x, ints([0]))
    assert_close(verify(x, ints([0]), disable_state_update=True), expected)
    assert_close(decode(x, ints([0]), intermediate_states_buffer=buffer[..., :-16]), expected)
    assert_close(x.state, states[:, -1])
    assert_close(buffer[..., :-16], states)
    assert framed["state"][..., -16:].isinf().all() and buffer[..., -16:].isinf().all()


def test_fp16_holds_a_large_state_and_a_zero_key():
    x = small(1, 2, 1, dtype=FP16)
    x.state[0, 0, 0, 0], x.k[:, 0], x.v[:, 0] = 70000, 0, 70
    expected, states = truth(x, ints([0]))
    assert_close(verify(x, ints([0]), disable_state_update=True), expected, 2**-9)  # TF32, then fp16
    assert_close(decode(x, ints([0])), expected)
    assert_close(x.state, states[:, -1])


@pytest.mark.parametrize("disable_output", [False, True])
def test_the_pool_gets_the_state_after_the_last_accepted_token(disable_output):
    x = small(4, 3, 8, heads=(1, 1), state_dtype=BF16)
    reads, before, given = ints([0, 1, 2, -1]), x.state.clone(), torch.full_like(x.v, 7)
    expected, states = truth(x, reads)
    x.v[1, 2] = torch.nan  # A rejected draft may hold anything.
    output = verify_pool(
        x, reads, output_state_indices=ints([4, 5, 6, 7]), accepted_steps=ints([-1, 1, 9, 0]),
        output=given, disable_output=disable_output,
    )  # fmt: skip
    assert output is given
    assert_close(output[::2], torch.full_like(expected[::2], 7) if disable_output else expected[::2])
    assert_close(x.state[5:7], states[[1, 2], [1, 2]])
    assert torch.equal(x.state[[0, 1, 2, 3, 4, 7]], before[[0, 1, 2, 3, 0, 7]])


@pytest.mark.parametrize(("tokens", "steps"), [(2, 1), (6, 2)])
def test_recovery_keeps_the_state_part_way_and_runs_on(tokens, steps):
    x = small(1, tokens, 1, heads=(1, 1), state_dtype=BF16)
    expected, states = truth(x, ints([0]))
    assert_close(verify_pool(x, ints([0]), recovery_steps=steps), expected)
    assert_close(x.state, states[:, steps - 1])


def test_only_accepted_tokens_go_to_their_own_slots():
    x = small(1, 3, 5, heads=(1, 1), state_dtype=BF16)
    before = x.state.clone()
    _, states = truth(x, ints([0]))
    slots = {"ssm_state_indices": ints([[1, 2, 3]]), "output_state_indices": ints([4])}
    verify_pool(x, ints([0]), accepted_steps=ints([1]), **slots)
    assert_close(x.state[[1, 2, 4]], states[0, [0, 1, 1]])
    assert torch.equal(x.state[::3], before[::3])


def test_the_output_only_call_keeps_the_pool_and_the_one_token_call_advances_it():
    x = small(1, 1, 1, state_dtype=BF16)
    expected, states = truth(x, ints([0]))
    for call in (pooled.gated_delta_rule_mtp_wy_output_only, pooled.gated_delta_rule):
        assert_close(verify_pool(x, ints([0]), call), expected)
    assert_close(x.state, states[:, 0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softplus_beta": 2.0}, NotImplementedError, "softplus_beta must be 1"),
        ({"softplus_threshold": 3.0}, NotImplementedError, "at least 20"),
        ({"k": None}, TypeError, "pass q, k, v and b"),
        ({"initial_state_indices": None}, TypeError, "its slots"),
        ({"recovery_steps": 3}, ValueError, "from 0 to the 2 tokens"),
        ({"recovery_steps": 1, "disable_state_update": True}, ValueError, "recovery_steps needs"),
        ({"accepted_steps": ints([0, 0])}, ValueError, "accepted_steps has shape"),
        ({"initial_state_source": ints([0])}, TypeError, "initial_state_source has dtype"),
    ],
)
def test_wrong_arguments_of_the_bf16_calls(options, error, message):
    with pytest.raises(error, match=message):
        verify_pool(small(1, 2, 1), ints([0]), **options)


@pytest.mark.parametrize("update", [True, False])
def test_strided_views_are_read_and_written_where_they_lie(update):
    x = small(2, 3, 6, heads=(2, 4))
    x.q, x.k, x.v = torch.cat([x.q, x.k, x.v], dim=2).split([2, 2, 4], dim=2)
    x.a, x.b = torch.stack([x.a, x.b], dim=-1).unbind(-1)
    x.A_log, x.dt_bias = torch.stack([x.A_log, x.dt_bias], dim=-1).unbind(-1)
    whole, before = x.state, x.state.clone()
    x.state = whole[::2].transpose(2, 3)
    reads, writes = ints([[2, 1], [0, 0]]).unbind(1)
    output = torch.empty_like(x.v.permute(3, 2, 1, 0).contiguous()).permute(3, 2, 1, 0)
    expected, states = truth(x, reads)
    decode(x, reads, output=output, output_state_indices=writes, disable_state_update=not update)
    assert_close(output, expected)
    untouched = [1, 3, 4, 5] if update else list(range(6))
    assert torch.equal(whole[untouched], before[untouched])
    if update:
        assert_close(x.state[writes], states[:, -1])


@pytest.mark.parametrize("state_dtype", [FP32, BF16])
def test_shared_reads_padding_and_slots_past_the_pool(state_dtype):
    x = small(7, 1, 9, state_dtype=state_dtype)
    guarded, before = x.state, x.state.clone()
    x.state = guarded[2:-2]
    reads = ints([0, 0, -1, 1, 5, 1, 2**32 + 1], torch.int64)
    writes = ints([3, 4, 2, -1, 2, 5, 2], torch.int64)
    expected, states = truth(x, reads)
    output = decode(x, reads, output_state_indices=writes, output=torch.full_like(x.v, torch.nan))
    assert_close(output[[0, 1, 3, 5]], expected[[0, 1, 3, 5]])
    assert not output[[2, 4, 6]].any()
    assert_close(x.state[3:], states[:2, 0])
    untouched = [0, 1, 2, 3, 4, 7, 8]
    assert torch.equal(guarded[untouched], before[untouched])


@pytest.mark.parametrize(("tokens", "state_dtype"), [(2, FP32), (4, BF16), (7, FP32), (12, FP32)])
@pytest.mark.parametrize("update", [True, False])
def test_snapshots_go_by_batch_row_into_a_larger_buffer(tokens, state_dtype, update):
    x = small(3, tokens, 4, state_dtype=state_dtype, heads=(1, 2 if tokens < 5 else 1))
    reads, before = ints([3, -1, 0]), x.state.clone()
    buffer = x.state.new_full((4, tokens + 2, *x.state.shape[1:]), 7.0)
    expected, states = truth(x, reads)
    output = verify(x, reads, intermediate_states_buffer=buffer, disable_state_update=not update)
    assert_close(output[::2], expected[::2])
    assert_close(buffer[::2, :tokens].flatten(0, 1), states[::2].flatten(0, 1))
    assert not output[1].any()
    assert (buffer[1::2] == 7).all()
    assert (buffer[:, tokens:] == 7).all()
    if update:
        before[[3, 0]] = buffer[::2, tokens - 1]
    assert torch.equal(x.state, before)


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (2, {"decay": "strong"}),
        (3, {"dtype": FP16, "state_dtype": BF16}),
        (4, {"dim": 128, "heads": (2, 4)}),
        (4, {"dim": 128, "state_dtype": BF16}),
        (5, {"dim": 256, "keys": "correlated"}),
        (8, {"dim": 128, "keys": "repeated", "decay": "weak"}),
        (9, {"dim": 16, "heads": (1, 1)}),
        (4, {"dtype": FP32}),
    ],
)
def test_verification_that_keeps_nothing(tokens, options):
    x = small(3, tokens, 3, **options)
    reads, before, normalise = ints([2, 3, 2]), x.state.clone(), "keys" not in options
    expected, _ = truth(x, reads, normalise=normalise)
    output = torch.full_like(x.v, torch.nan)
    verify(x, reads, output=output, disable_state_update=True, use_qk_l2norm=normalise)
    assert_close(output[::2].flatten(0, 1), expected[::2].flatten(0, 1))
    assert not output[1].any()
    assert torch.equal(x.state, before)


def test_each_token_can_go_to_its_own_pool_slot():
    x = small(2, 2, 6)
    reads, before = ints([0, 1]), x.state.clone()
    _, states = truth(x, reads)
    verify(
        x, reads, ssm_state_indices=ints([[0, 4], [-1, 2]]), disable_state_update=False, check_indices=True
    )
    assert_close(x.state[[0, 4, 2]], states[[0, 0, 1], [0, 1, 1]])
    assert torch.equal(x.state[1::2], before[1::2])


def test_verification_warns_and_keeps_the_pool_by_default():
    x = small(1, 2, 1)
    before = x.state.clone()
    with pytest.warns(UserWarning, match="means True"):
        verify(x, ints([0]))
    assert torch.equal(x.state, before)


def test_a_long_chain_of_decodes_does_not_drift():
    x = small(1, 48, 1, decay="weak", heads=(1, 1), dim=16)
    _, states = truth(x, ints([0]))
    for t in range(48):
        decode(x, ints([0]), **{name: getattr(x, name)[:, t : t + 1] for name in "qkvab"})
    assert_close(x.state, states[:, -1])


@pytest.mark.parametrize("logit", [-200.0, -12.0, -0.01, 3.0, 200.0])
def test_gates_hold_over_their_whole_range(logit):
    x = small(1, 1, 1)
    x.a[:], x.b[:], x.A_log[:] = logit, logit / 4, 10.0 if logit < -1 else 0.0
    _, states = truth(x, ints([0]))
    decode(x, ints([0]))
    assert_close(x.state, states[:, 0])


def test_an_empty_batch_is_fine():
    assert decode(small(0, 1, 2), ints([])).shape == (0, 1, 2, 32)
    assert verify(small(0, 2, 2), ints([]), disable_state_update=True).shape == (0, 2, 2, 32)


@pytest.mark.parametrize(
    ("reads", "writes", "message"),
    [
        ([0, 4], None, "request 1 reads slot 4, past the pool's 4 slots"),
        ([0, 1], [9, 1], "request 0 writes slot 9"),
        ([2, 2], None, r"slot 2 is written 2 times, by requests \[0, 1\]"),
        ([0, 1], [1, 3], "slot 1 is read by request 1 while request 0 writes it"),
    ],
)
def test_the_index_check_names_the_slot_and_changes_nothing(reads, writes, message):
    x = small(2, 1, 4)
    before = x.state.clone()
    with pytest.raises(ValueError, match=message):
        decode(x, ints(reads), output_state_indices=writes and ints(writes), check_indices=True)
    assert torch.equal(x.state, before)


def test_the_index_check_accepts_shared_reads_and_padding():
    x = small(4, 1, 4)
    output = decode(x, ints([0, 0, -1, -1]), output_state_indices=ints([1, -1, 1, -1]), check_indices=True)
    assert output[:2].any()
    assert decode(x, ints([0, 0, 0, 0]), disable_state_update=True, check_indices=True).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"k": x.k.half()}, TypeError, "k has dtype torch.float16"),
        (lambda x: {"q": x.q[:, 0]}, ValueError, r"q has shape \[2, 2, 32\]; it must be \[B, T, H, K\]"),
        (lambda x: {"v": x.v[:, :, :3]}, ValueError, "3 value heads must be a multiple of the 2"),
        (lambda x: {"v": x.v[..., :24]}, ValueError, "head size 24"),
        (lambda x: {"a": x.a[:1]}, ValueError, "a has shape"),
        (lambda x: {"A_log": None}, TypeError, "A_log must be a tensor"),
        (lambda x: {"dt_bias": x.dt_bias.to("meta")}, ValueError, "dt_bias is on meta"),
        (lambda x: {"initial_state": x.state.half()}, TypeError, "initial_state has dtype"),
        (lambda x: {"initial_state": x.state[:1].expand_as(x.state)}, ValueError, "expanded view"),
        (lambda x: {"initial_state_indices": ints([0])}, ValueError, "initial_state_indices has shape"),
        (lambda x: {"initial_state_indices": None}, ValueError, "together"),
        (lambda x: {"output_state_indices": ints([0, 1], FP32)}, TypeError, "output_state_indices has dtype"),
        (lambda x: {"state": x.state.clone()}, ValueError, "either state"),
        (lambda x: {"output": x.q}, ValueError, "output has shape"),
        (lambda x: {"intermediate_states_buffer": x.state[:1, None]}, ValueError, "needs 2 rows of 1 tokens"),
    ],
)
def test_wrong_arguments_raise_at_once(change, error, message):
    x = small(2, 1, 3, heads=(2, 4))
    with pytest.raises(error, match=message):
        decode(x, ints([0, 1]), **change(x))


def test_options_that_would_be_ignored_raise():
    x = small(1, 2, 3)
    with pytest.raises(NotImplementedError, match="verify_parents"):
        verify(x, ints([0]), verify_parents=ints([[0, 0]]))
    with pytest.raises(ValueError, match="needs disable_state_update=False"):
        verify(x, ints([0]), ssm_state_indices=ints([[1, 2]]), disable_state_update=True)


@pytest.mark.parametrize("tokens", [1, 2])
def test_offsets_past_two_to_the_31(tokens):
    """A CPU commits only the pages that are touched."""
    x = small(1, tokens, 1, state_dtype=BF16)
    expected, states = truth(x, ints([0]))
    first, x.state = x.state, x.state.new_empty_strided((3, *x.state.shape[1:]), (2**30 + 64, 1024, 32, 1))
    x.state[2] = first[0]
    assert_close(decode(x, ints([2]), disable_state_update=tokens > 1), expected)
    assert_close(x.state[2:], states[:, 0] if tokens == 1 else first)


@pytest.mark.gpu
def test_a_pool_of_4096_slots_of_64_heads():
    x = small(3, 1, 3, heads=(16, 64), dim=128, state_dtype=BF16)
    expected, states = truth(x, ints([0, 1, 2]))
    reads, writes = ints([4095, 2048, 0]), ints([2047, 4094, 3000])
    first, x.state = x.state, x.state.new_zeros(4096, 64, 128, 128)
    x.state[reads] = first
    assert_close(decode(x, reads, output_state_indices=writes), expected)
    assert_close(x.state[writes], states[:, 0])
    assert x.state.flatten(1).any(1).nonzero().flatten().tolist() == [0, 2047, 2048, 3000, 4094, 4095]


@pytest.mark.gpu
@pytest.mark.parametrize("state_dtype", [FP32, BF16])
@pytest.mark.parametrize("mode", ["decode", "snapshots", "read-only"])
def test_every_batch_size_is_right_and_repeats_bit_for_bit(mode, state_dtype):
    """The tiling changes with the batch size, and a race would show as a changing result."""
    for batch in (1, 2, 8, 16, 31, 70):
        x = small(batch, 1 if mode == "decode" else 4, batch, heads=(4, 8), dim=128, state_dtype=state_dtype)
        reads, before = torch.randperm(batch, device=DEVICE), x.state.clone()
        expected, states = truth(x, reads)
        buffer = torch.empty_like(states, dtype=state_dtype) if mode == "snapshots" else None
        results = []
        for _ in range(10):
            x.state.copy_(before)
            output = decode(
                x, reads, intermediate_states_buffer=buffer, disable_state_update=mode == "read-only"
            )
            results.append(torch.cat([output.flatten(), x.state.flatten()]))
        assert all(torch.equal(result, results[0]) for result in results)
        assert_close(output, expected)
        assert_close(x.state[reads], before[reads] if mode == "read-only" else states[:, -1])
        if buffer is not None:
            assert_close(buffer, states)


@pytest.mark.parametrize("tiling", [Tiling(4, 32, 1), Tiling(16, 64, 4, 128, True, True)])
def test_tiles_of_a_few_rows_cover_the_state(tiling):
    x = small(1, 2, 1, heads=(1, 1), dim=64)
    expected, states = truth(x, ints([0]))
    output = torch.full_like(x.v, torch.nan)
    operands = (x.q, x.k, x.v, x.A_log, x.a, x.dt_bias, x.b, 64**-0.5, output, x.state, x.state)
    recurrent.advance(*operands, normalise=True, tiling=tiling)
    assert_close(output, expected)
    assert_close(x.state, states[:, -1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "state_dtype", "snapshots"),
    [(1, FP32, False), (1, BF16, False), (4, FP32, False), (4, FP32, True)],
)
def test_flashinfer_agrees(tokens, state_dtype, snapshots):
    flashinfer = pytest.importorskip("flashinfer.gdn_decode")
    results = []
    for run in (gated_delta_rule_decode_pretranspose, flashinfer.gated_delta_rule_decode_pretranspose):
        x = small(4, tokens, 8, heads=(16, 32), dim=128, state_dtype=state_dtype)
        buffer = x.state.new_zeros(4, tokens, 32, 128, 128) if snapshots else None
        output, pool = run(
            **vars(x) | {"state": None}, initial_state=x.state, initial_state_indices=ints([5, 0, 0, 2]),
            output_state_indices=ints([5, 1, 7, 3]), intermediate_states_buffer=buffer,
            disable_state_update=tokens > 1 and not snapshots,
        )  # fmt: skip
        results.append([output, pool, buffer] if snapshots else [output, pool])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 2 * LIMITS[ours.dtype])
