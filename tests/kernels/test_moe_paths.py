"""Each path of the MoE gives the oracle's result. On a CPU, Triton is interpreted and CUDA emulated."""

import pytest
import torch

import emulator
import moe_oracle as oracle
from harness_kernels.common.counters import counters_on
from harness_kernels.moe import cuda_path, fp8_block_scale_moe, slices, triton_path

ON_GPU = torch.cuda.is_available()


def on(*emulated):
    """Runs a test on every path on a GPU. Elsewhere each size of a CUDA kernel costs seconds to build."""
    return pytest.mark.parametrize(
        "run", ["triton", "slices", "tiles"] if ON_GPU else emulated, indirect=True
    )


every_path = on("triton", "slices", "tiles")


@pytest.fixture
def run(request, monkeypatch):
    """Calls the function, held to one path. Sizes that a CUDA path does not take go to the Triton one."""
    capability = {"triton": (8, 9), "slices": (10, 0), "tiles": (9, 0)}[request.param]
    emulator.act_as(monkeypatch, capability, multiprocessors=None if ON_GPU else 5)
    if request.param == "tiles":
        monkeypatch.setattr(slices, "supports", lambda job: False)
    counters = counters_on(torch.device(oracle.DEVICE))
    for path in (cuda_path, triton_path):
        monkeypatch.setattr(path, "counters_on", lambda device: counters)

    def call(x):
        output = torch.full(x.hidden_states.shape, torch.nan, dtype=torch.bfloat16, device=oracle.DEVICE)
        assert fp8_block_scale_moe(**vars(x), output=output) is output
        assert not counters.any()
        return output

    return call


@on("triton")
@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "local": 32},
        {"tokens": 9, "experts": 256, "local": 32, "offset": 224},
        {"tokens": 63, "local": 2},
        {"tokens": 5, "hidden": 384, "intermediate": 256, "local": 3},
        {"tokens": 7, "experts": 15, "n_group": 3, "topk_group": 2, "top_k": 3, "local": 5, "offset": 4},
        {"tokens": 6, "experts": 96, "n_group": 1, "topk_group": 1, "top_k": 40, "local": 3},
        {"tokens": 6, "experts": 4, "n_group": 2, "topk_group": 1, "top_k": 1, "local": 4, "offset": 0},
    ],
    ids=lambda sizes: "-".join(map(str, sizes.values())),
)
def test_any_sizes(run, sizes):
    x = oracle.inputs(**sizes)
    output = run(x)
    assert output.any()
    oracle.assert_right(x, output)


@every_path
def test_rows_of_several_stages(run):
    x = oracle.inputs(3, hidden=1280, intermediate=640, local=2, offset=0, top_k=32)
    assert oracle.routing_weights(x)[:, :2].any(0).all()
    oracle.assert_right(x, run(x))


@on("triton")
@pytest.mark.parametrize("rows", [64, 128])
def test_more_row_tiles_than_slots(run, rows, monkeypatch):
    choose = triton_path.choose_tiling
    monkeypatch.setattr(
        triton_path, "choose_tiling", lambda *given: choose(*given)._replace(rows=rows, stages=2, slots=3)
    )
    x = oracle.inputs(130, local=4)
    oracle.local_bias(x).add_(3)
    oracle.assert_right(x, run(x))


@every_path
@pytest.mark.parametrize("tokens", [9, 90, 200])
def test_one_expert_takes_every_token(run, tokens):
    x = oracle.inputs(tokens, local=4)
    oracle.local_bias(x)[1] += 3
    assert oracle.routing_weights(x)[:, 9].all()
    oracle.assert_right(x, run(x))


@on("triton")
def test_every_choice_is_local(run):
    x = oracle.inputs(18)
    oracle.local_bias(x).add_(3)
    assert oracle.routing_weights(x)[:, 8:16].all()
    oracle.assert_right(x, run(x))


@every_path
def test_no_local_expert_gives_zeros(run):
    x = oracle.inputs(5, local=4)
    oracle.local_bias(x).sub_(3)
    assert not run(x).any()


@every_path
@pytest.mark.parametrize("offset", [-2, 62, 64, -(2**40), 2**40])
def test_local_experts_past_either_end_get_no_tokens(run, offset):
    x = oracle.inputs(12, local=4, offset=offset)
    oracle.assert_right(x, run(x))


@every_path
def test_equal_scores_go_to_the_lower_index(run):
    x = oracle.inputs(2, local=4, offset=6)
    x.routing_logits.zero_()
    x.routing_bias.fill_(-1)  # and every score is negative
    assert oracle.routing_weights(x)[:, :8].all()
    oracle.assert_right(x, run(x))


@every_path
def test_a_token_with_nan_logits_spoils_no_other(run):
    x = oracle.inputs(4, local=4, offset=0)
    wanted = oracle.expected(x)
    x.routing_logits[0] = torch.nan
    assert oracle.token_errors(run(x), wanted)[1:].max() < 0.06


@every_path
@pytest.mark.parametrize("scale", [0, 1e-6, 1e6])
def test_values_far_outside_fp16(run, scale):
    x = oracle.inputs(4, local=4)
    oracle.local_bias(x)[:2] += 3
    x.hidden_states_scale *= scale
    oracle.assert_right(x, run(x))


@on("triton")
def test_other_types_and_strides(run):
    x = oracle.inputs(4, local=4)
    x.routing_logits, x.routing_bias = x.routing_logits.bfloat16(), x.routing_bias.float()
    x.hidden_states_scale = x.hidden_states_scale.T.contiguous().T
    oracle.assert_right(x, run(x))
