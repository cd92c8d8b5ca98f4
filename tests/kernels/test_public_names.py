import pickle

import gdn_kernels
from harness_kernels import gdn


def test_gdn_kernels_gives_the_familys_public_names_and_no_others():
    assert gdn_kernels.__all__ == [
        "GatedDeltaNet",
        "LayerCache",
        "chunk_gated_delta_rule",
        "gated_delta_rule_decode_pretranspose",
        "gated_delta_rule_mtp",
    ]
    assert all(getattr(gdn_kernels, name) is getattr(gdn, name) for name in gdn_kernels.__all__)
    assert not hasattr(gdn_kernels, "recurrent")


def test_a_pickle_finds_the_layer_under_gdn_kernels():
    assert pickle.loads(b"cgdn_kernels.layer\nGatedDeltaNet\n.") is gdn.GatedDeltaNet
