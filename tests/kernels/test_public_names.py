import pickle
from importlib import import_module

import pytest

import gdn_kernels
from harness_kernels import gdn

POOLED = ["gated_delta_rule", "gated_delta_rule_mtp"]


def test_gdn_kernels_gives_the_familys_public_names_and_no_others():
    assert gdn_kernels.__all__ == [
        "GatedDeltaNet",
        "LayerCache",
        "chunk_gated_delta_rule",
        "gated_delta_rule_decode",
        "gated_delta_rule_decode_pretranspose",
        "gated_delta_rule_mtp",
    ]
    assert all(getattr(gdn_kernels, name) is getattr(gdn, name) for name in gdn_kernels.__all__)
    assert not hasattr(gdn_kernels, "recurrent")


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("gdn_prefill", ["chunk_gated_delta_rule"]),
        ("gdn_decode", ["gated_delta_rule_decode", "gated_delta_rule_decode_pretranspose", POOLED[1]]),
        ("gdn_kernels", [*POOLED, "gated_delta_rule_mtp_wy_output_only"]),
        ("gdn_kernels.gdn_decode_bf16_state", POOLED),
        ("gdn_decode_bf16_state", POOLED),
    ],
)
def test_flashinfers_modules_are_under_both_packages(path, names):
    short, long = import_module(f"gdn_kernels.{path}"), import_module(f"harness_kernels.gdn.{path}")
    assert short.__all__ == long.__all__ == names
    assert all(getattr(short, name) is getattr(long, name) for name in names)


def test_a_pickle_finds_the_layer_under_gdn_kernels():
    assert pickle.loads(b"cgdn_kernels.layer\nGatedDeltaNet\n.") is gdn.GatedDeltaNet
