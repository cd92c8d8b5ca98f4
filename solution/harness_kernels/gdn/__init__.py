"""Gated DeltaNet kernels in Triton, callable as FlashInfer's are.

The modules named `gdn_*` are FlashInfer's, and the rest are private. Names load on first use, so
importing one module does not load the rest.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "GatedDeltaNet": "layer",
    "LayerCache": "layer",
    "chunk_gated_delta_rule": "gdn_prefill",
    "gated_delta_rule_decode": "gdn_decode",
    "gated_delta_rule_decode_pretranspose": "gdn_decode",
    "gated_delta_rule_mtp": "gdn_decode",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
