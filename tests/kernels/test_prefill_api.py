"""The contest entry and `chunk_gated_delta_rule`, on whichever path this machine chooses."""

import pytest
import torch

import gdn_oracle as oracle
from gdn_kernels import chunk_gated_delta_rule
from harness_kernels.gdn import prefill, prefill_cuda
from harness_kernels.gdn.prefill_job import Prefill

SIZES = {} if torch.cuda.is_available() else {"heads": (2, 4), "dim": 32}


def raw_gates(x):
    return {
        "g": x.a, "beta": x.b, "A_log": x.A_log, "dt_bias": x.dt_bias,
        "use_gate_in_kernel": True, "beta_is_logit": True,
    }  # fmt: skip


def assert_matches(results, expected):
    assert oracle.relative_error(results[0], expected[0]) < 0.01
    assert oracle.relative_error(results[1], expected[1], 2) < 0.01


@pytest.mark.parametrize(("lengths", "scale"), [([0, 37, 2], 0.0), ([5], 0.5), ([0], None), ([], None)])
def test_contest_entry(lengths, scale):
    x = oracle.make_prefill_inputs(lengths, **SIZES)
    results = torch.full_like(x.v, torch.nan), torch.full_like(x.state, torch.nan)
    prefill.run(*vars(x).values(), scale, *results)
    assert_matches(results, oracle.prefill(**vars(x), scale=scale))


@pytest.mark.parametrize("form", ["linear", "log", "raw"])
def test_forms_of_the_gates(form):
    x = oracle.make_prefill_inputs([35, 4], **SIZES)
    alpha, beta = (gate.float() for gate in oracle.gates(x.A_log, x.a, x.dt_bias, x.b))
    gates = {
        "linear": {"g": alpha, "beta": beta},
        "log": {"g": alpha.log(), "beta": beta, "gate_domain": "log"},
        "raw": raw_gates(x),
    }[form]
    states = {"initial_state": x.state, "output_final_state": True}
    results = chunk_gated_delta_rule(x.q, x.k, x.v, cu_seqlens=x.cu_seqlens, **states, **gates)
    assert_matches(results, oracle.prefill(**vars(x)))


def test_defaults_are_no_decay_full_strength_and_a_zero_state():
    x = oracle.make_prefill_inputs([40], **SIZES)
    output = chunk_gated_delta_rule(x.q, x.k, x.v, cu_seqlens=x.cu_seqlens)
    ones = torch.ones_like(x.a)
    assert (
        oracle.relative_error(output, oracle.recurrence(x.q, x.k, x.v, ones, ones, 0 * x.state[0])[0]) < 0.01
    )


def test_float32_and_layouts_that_the_cuda_kernel_leaves_to_triton():
    x = oracle.make_prefill_inputs([35, 4], heads=(1, 2), dim=32, dtype=torch.float32)
    x.v, x.state = x.v[..., :16], x.state[:, :, :16].mT.contiguous().mT
    x.k = x.k.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    results = chunk_gated_delta_rule(
        x.q, x.k, x.v, initial_state=x.state, output_final_state=True, cu_seqlens=x.cu_seqlens, **raw_gates(x)
    )
    assert_matches(results, oracle.prefill(**vars(x)))


def test_cuda_kernel_takes_only_aligned_rows_of_its_size():
    x = oracle.make_prefill_inputs([4])
    job = Prefill(x.q, x.k, x.v, x.v, x.cu_seqlens, 1.0, source=x.state)
    assert prefill_cuda.fits(job)
    shifted = x.q.new_empty(x.q.numel() + 1)[1:].view_as(x.q)
    for change in ({"q": shifted}, {"q": x.q.float()}, {"v": x.v[..., :64]}, {"source": x.state.mT}):
        assert not prefill_cuda.fits(job._replace(**change))


def pooled(x, pool, slots):
    states = {"initial_state": pool, "output_state": pool, "state_indices": slots, "output_final_state": True}
    return chunk_gated_delta_rule(x.q, x.k, x.v, cu_seqlens=x.cu_seqlens, **states, **raw_gates(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_pool_is_updated_in_place(compiled):
    x = oracle.make_prefill_inputs([35, 0, 4], **SIZES)
    slots = torch.tensor([3, 1, 0], device=oracle.DEVICE)
    pool = torch.ones(5, *x.state.shape[1:], device=oracle.DEVICE).index_copy(0, slots, x.state)
    call = torch.compile(pooled, fullgraph=True, backend="aot_eager") if compiled else pooled
    output, returned = call(x, pool, slots)
    expected_output, expected_state = oracle.prefill(**vars(x))
    assert returned is pool
    assert_matches((output, pool[[3, 0]]), (expected_output, expected_state[::2]))
    assert torch.equal(pool[1], x.state[1]) and (pool[[2, 4]] == 1).all()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: {"checkpoint_every_n_tokens": 64}, NotImplementedError, "checkpoint_every_n_tokens"),
        (lambda x: {"use_cp": True}, NotImplementedError, "use_cp"),
        (lambda x: {"backend": "cudnn"}, NotImplementedError, "backend"),
        (lambda x: {"prefix_lens": x.cu_seqlens}, TypeError, "prefix_lens"),
        (lambda x: {"cu_seqlens": None}, ValueError, "cu_seqlens must hold"),
        (lambda x: {"cu_seqlens": x.cu_seqlens.float()}, TypeError, "cu_seqlens has dtype.*int32"),
        (lambda x: {"gate_domain": "exp"}, ValueError, "gate_domain"),
        (lambda x: {"A_log": x.A_log}, ValueError, "need use_gate_in_kernel"),
        (lambda x: {"use_gate_in_kernel": True}, ValueError, "needs g, A_log and dt_bias"),
        (lambda x: {"beta_is_logit": True}, ValueError, "needs beta"),
        (lambda x: {"output_state": x.state}, ValueError, "needs output_final_state"),
        (lambda x: {"state_indices": x.cu_seqlens[1:], "output_final_state": True}, ValueError, "the pool"),
        (lambda x: {"output_state_indices": x.cu_seqlens[1:]}, ValueError, "needs state_indices"),
        (lambda x: {"initial_state": x.state[:1]}, ValueError, r"initial_state has .* must be \[2, 8"),
        (lambda x: {"v": x.v[:, :6]}, ValueError, "multiple"),
        (lambda x: {"v": x.v[..., :48]}, ValueError, "head size 48"),
        (lambda x: {"q": x.q[None]}, ValueError, "tokens, heads, size"),
        (lambda x: {"k": x.k.half()}, TypeError, "k has dtype.*must be torch.bfloat16"),
        (lambda x: {"v": x.v.repeat(1, 1, 2)}, ValueError, "head size 256"),
        (lambda x: {"beta": 0.5}, TypeError, "beta must be a tensor"),
        (lambda x: {"output": x.v[:1].expand_as(x.v)}, ValueError, "output is written"),
        (
            lambda x: {"output_state": x.state[:1].expand_as(x.state), "output_final_state": True},
            ValueError,
            "output_state is written",
        ),
        (lambda x: {"g": x.a.to("meta")}, ValueError, "g is on meta"),
    ],
)
def test_refusals(change, error, words):
    x = oracle.make_prefill_inputs([3, 4])
    with pytest.raises(error, match=words):
        chunk_gated_delta_rule(**{"q": x.q, "k": x.k, "v": x.v, "cu_seqlens": x.cu_seqlens, **change(x)})


@pytest.mark.gpu
def test_agrees_with_flashinfer():
    peer = pytest.importorskip("flashinfer.gdn_prefill")
    x = oracle.make_prefill_inputs([200, 3, 64])
    alpha, beta = (gate.float() for gate in oracle.gates(x.A_log, x.a, x.dt_bias, x.b))
    arguments = (x.q, x.k, x.v, alpha, beta, None, x.state, True, x.cu_seqlens)
    assert_matches(chunk_gated_delta_rule(*arguments), peer.chunk_gated_delta_rule(*arguments, use_cp=False))
