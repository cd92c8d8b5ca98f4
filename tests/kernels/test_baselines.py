"""The FlashInfer and FLA wrappers compute the definitions, afresh on every call."""

from importlib import import_module
from pathlib import Path

import pytest
import torch

import dsa_oracle
import gdn_oracle as oracle
from harness.engine.gpu import timing

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["flashinfer", "fla"])
def peer(request, monkeypatch):
    pytest.importorskip(request.param)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "solution/baselines")
    return request.param


def test_decode(peer):
    x = oracle.make_inputs((4, 1), 4)
    expected, states = oracle.decode(**vars(x), scale=0.1)
    output, state = import_module(f"wrappers.{peer}_decode").run(*vars(x).values(), 0.1)
    assert oracle.relative_error(output, expected) < 3e-3
    assert oracle.relative_error(state, states[:, 0]) < 1e-5


@pytest.mark.parametrize("lengths", [[70], [100, 1, 200]])
def test_prefill_follows_new_values_in_the_same_buffers(peer, lengths):
    x = oracle.make_prefill_inputs(lengths)
    outputs = (torch.empty_like(x.v), torch.empty_like(x.state)) if peer == "flashinfer" else ()
    for _ in range(2):
        results = import_module(f"wrappers.{peer}_prefill").run(*vars(x).values(), 0.1, *outputs) or outputs
        for actual, expected in zip(results, oracle.prefill(**vars(x), scale=0.1), strict=True):
            assert oracle.relative_error(actual, expected) < 0.01
        x.v.normal_()
        x.a.normal_()
        x.cu_seqlens[1:-1] += 80


@pytest.mark.parametrize("peer", ["flashinfer"], indirect=True)
def test_sparse_attention_follows_new_indices_in_the_same_buffer(peer):
    x = dsa_oracle.attention_inputs([3, 700])
    x.ckv_cache /= 4
    output, lse = torch.empty_like(x.q_nope), x.q_nope[..., 0].float()
    for _ in range(2):
        import_module(f"wrappers.{peer}_attention").run(*vars(x).values(), output, lse)
        dsa_oracle.assert_attends(x, output, lse)
        x.sparse_indices.copy_(x.sparse_indices.flip(0, 1))


@pytest.mark.parametrize("peer", ["flashinfer"], indirect=True)
def test_sparse_attention_is_timed_without_its_planning(peer):
    x = dsa_oracle.attention_inputs([3, 700])
    arguments = (*vars(x).values(), torch.empty_like(x.q_nope), x.q_nope[..., 0].float())
    run = import_module(f"wrappers.{peer}_attention").run
    calls = timing.measure(lambda: run(*arguments), iterations=3).activities
    assert [len(call) for call in calls] == [2, 2, 2]  # the comparison and the attention, and no copy
