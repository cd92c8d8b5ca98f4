"""The MoE function's argument checks, and its builds."""

import pytest
import torch

import moe_oracle as oracle
from harness_kernels.moe import fp8_block_scale_moe


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("routing_logits", lambda x: x[:1], ValueError, r"must be \[2, experts\]"),
        ("routing_logits", lambda x: x.to("meta"), ValueError, "is on meta"),
        ("routing_bias", lambda x: x[1:], ValueError, r"must be \[64\]"),
        ("hidden_states", torch.Tensor.bfloat16, TypeError, "must be torch.float8_e4m3fn"),
        ("hidden_states_scale", lambda x: x[:1], ValueError, r"must be \[2, 2\]"),
        ("gemm1_weights", lambda x: x.mT, ValueError, "must be contiguous"),
        ("gemm1_weights_scale", torch.Tensor.half, TypeError, "must be torch.float32"),
        ("gemm2_weights", lambda x: x[..., :100], ValueError, "multiples of 128"),
        ("gemm2_weights", lambda x: x[:0], ValueError, "1 to 1024 experts"),
        ("gemm2_weights_scale", lambda x: x.mT, ValueError, r"must be \[8, 2, 1\]"),
        ("local_expert_offset", torch.tensor, TypeError, "must be an integer"),
        ("routed_scaling_factor", torch.tensor, TypeError, "must be a number"),
        ("n_group", lambda _: 5, ValueError, "must divide the 64 experts"),
        ("n_group", lambda _: 64, ValueError, "groups of 2 or more"),
        ("topk_group", lambda _: 9, ValueError, "from 1 to n_group, 8"),
        ("top_k", lambda _: 33, ValueError, "from 1 to the 32 experts"),
        ("output", torch.Tensor.float, TypeError, "must be torch.bfloat16"),
        ("output", lambda x: x.T.contiguous().T, ValueError, "must be contiguous"),
    ],
)
def test_refuses_before_any_launch(name, spoil, error, message):
    x = vars(oracle.inputs(2)) | {"output": torch.ones(2, 256, dtype=torch.bfloat16, device=oracle.DEVICE)}
    with pytest.raises(error, match=f"^{name} .*{message}"):
        fp8_block_scale_moe(**x | {name: spoil(x[name])})
    assert (x["output"] == 1).all()


def test_no_tokens():
    assert fp8_block_scale_moe(**vars(oracle.inputs(0))).shape == (0, 256)


def test_it_compiles_as_one_graph():
    x = oracle.inputs(3)
    step = torch.compile(lambda given: fp8_block_scale_moe(**given), fullgraph=True, backend="aot_eager")
    oracle.assert_right(x, step(vars(x)))
