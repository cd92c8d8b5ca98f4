"""Gated DeltaNet, callable as FlashInfer's is. Only the names here and in `flashinfer_paths` are public."""

from .decode.api import gated_delta_rule_decode, gated_delta_rule_decode_pretranspose, gated_delta_rule_mtp
from .flashinfer_paths import register
from .layer import GatedDeltaNet, LayerCache
from .prefill.api import chunk_gated_delta_rule

__all__ = [
    "GatedDeltaNet",
    "LayerCache",
    "chunk_gated_delta_rule",
    "gated_delta_rule_decode",
    "gated_delta_rule_decode_pretranspose",
    "gated_delta_rule_mtp",
]

register(__name__)
