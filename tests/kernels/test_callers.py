"""The calls that SGLang and vLLM make, with FlashInfer's modules swapped for ours.

Run as a script, it checks them and DSA under Triton's own interpreter, without the harness's patches.
"""

import os
import subprocess
import sys

import pytest
import torch
from gdn_kernels.gdn_decode import gated_delta_rule_decode_pretranspose
from gdn_kernels.gdn_kernels.gdn_decode_bf16_state import gated_delta_rule_mtp
from gdn_kernels.gdn_prefill import chunk_gated_delta_rule

import dsa_oracle
import gdn_oracle as oracle
from gdn_kernels import GatedDeltaNet
from harness_kernels.dsa import sparse_attention, topk_indexer

SIZES = {} if torch.cuda.is_available() else {"heads": (1, 1), "dim": 32}
BF16 = torch.bfloat16
ROUNDED = 2.5e-3  # Rounding to bf16 leaves 1.7e-3, and truncating twice that.


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=oracle.DEVICE)


def assert_close(actual, expected, limit):
    assert oracle.relative_error(actual, expected) < limit


def prefill(x, **options):
    alpha, beta = (gate.float() for gate in oracle.gates(x.A_log, x.a, x.dt_bias, x.b))
    results = chunk_gated_delta_rule(
        q=x.q, k=x.k, v=x.v, g=alpha, beta=beta, initial_state=x.state, output_final_state=True, **options
    )
    for actual, expected in zip(results, oracle.prefill(**vars(x)), strict=True):
        assert_close(actual, expected, 0.01)


def test_vllm_prefill():
    x = oracle.make_prefill_inputs([3, 9], **SIZES)
    prefill(x, cu_seqlens=x.cu_seqlens)


def test_sglang_prefill_with_checkpoints():
    x = oracle.make_prefill_inputs([3, 70], state_dtype=BF16, **SIZES)
    saved = torch.empty_like(x.state[:1])
    prefill(
        x, scale=None, cu_seqlens=x.cu_seqlens.int(), use_qk_l2norm_in_kernel=False,
        output=torch.empty_like(x.v), output_state=torch.empty_like(x.state), state_checkpoints=saved,
        checkpoint_cu_starts=ints(0, 0, 1).long(), checkpoint_every_n_tokens=64,
    )  # fmt: skip
    assert_close(saved, oracle.prefill(**vars(x) | {"cu_seqlens": ints(0, 3, 67)})[1][1:], 0.01)


def test_sglang_decode():
    x = oracle.make_inputs((2, 1), 2, keys="raw", state_dtype=BF16, **SIZES)
    expected, states = oracle.decode(**vars(x) | {"state": x.state.flip(0)}, normalise=True)
    output, _ = gated_delta_rule_decode_pretranspose(
        **vars(x) | {"state": None},
        use_qk_l2norm=True,
        initial_state=x.state,
        initial_state_indices=ints(1, -1),
    )
    assert_close(output[:1], expected[:1], ROUNDED)
    assert_close(x.state[1:], states[0], ROUNDED)


def test_sglang_verification_then_recovery():
    x = oracle.make_inputs((1, 3), 1, keys="raw", state_dtype=BF16, **SIZES)
    expected, states = oracle.decode(**vars(x), normalise=True)
    buffer = torch.empty_like(states, dtype=BF16)
    common = {name: tensor for name, tensor in vars(x).items() if name != "state"} | {
        "softplus_beta": 1.0, "softplus_threshold": 20.0, "initial_state_source": x.state,
        "initial_state_indices": ints(0), "use_qk_l2norm_in_kernel": True, "scale": None, "output": None,
    }  # fmt: skip
    for kept in (buffer, None):
        output = gated_delta_rule_mtp(**common, intermediate_states_buffer=kept, disable_state_update=True)
        assert_close(output, expected, ROUNDED)
    assert_close(buffer, states, ROUNDED)
    gated_delta_rule_mtp(**common, accepted_steps=ints(1), disable_state_update=False, disable_output=True)
    assert torch.equal(x.state, buffer[:, 1])


def check_layer():
    torch.manual_seed(0)
    narrow, x = GatedDeltaNet(32, 1, 1, 48, value_size=16, dtype=BF16), torch.randn(5, 32).to(BF16)
    narrow.A_log.fill_(-3)
    wide = GatedDeltaNet(32, 1, 1, 48, value_size=16, dtype=torch.float16)
    wide.load_state_dict(narrow.state_dict())
    cache, snapshots = narrow.new_cache(1, BF16), narrow.new_snapshots(1, 2)
    first = narrow(x[:3], cache, ints(-1), write_slots=ints(0), cu_seqlens=ints(0, 3))
    second = narrow(x[None, 3:], cache, ints(0), snapshots=snapshots)
    expected = wide(x.half(), wide.new_cache(1), ints(0), cu_seqlens=ints(0, 5))
    assert_close(torch.cat([first, second[0]])[None], expected[None], 0.015)
    narrow.rollback(cache, ints(0), snapshots, ints(1))
    assert torch.equal(cache.state, snapshots.state[:, 0].to(BF16))


def check_dsa():
    x, y = dsa_oracle.attention_inputs([70]), dsa_oracle.indexer_inputs([2060, 5])
    dsa_oracle.assert_attends(x, *sparse_attention(**vars(x)))
    dsa_oracle.assert_chooses(y, topk_indexer(**vars(y)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="for a CPU")
def test_all_is_right_under_tritons_own_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


if __name__ == "__main__":
    test_sglang_prefill_with_checkpoints()
    test_sglang_decode()
    test_sglang_verification_then_recovery()
    check_layer()
    check_dsa()
    assert "harness" not in sys.modules
