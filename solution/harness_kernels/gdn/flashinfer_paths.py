"""FlashInfer's module paths, so that a caller only swaps the package's name in an import."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from .decode import api as decode
from .decode import bf16_state
from .prefill import api as prefill

_BF16_STATE: dict[str, Callable[..., object]] = {
    "gated_delta_rule": bf16_state.gated_delta_rule,
    "gated_delta_rule_mtp": bf16_state.gated_delta_rule_mtp,
}

# A package comes before its modules.
MODULES: dict[str, dict[str, Callable[..., object]]] = {
    "gdn_prefill": {"chunk_gated_delta_rule": prefill.chunk_gated_delta_rule},
    "gdn_decode": {
        "gated_delta_rule_decode": decode.gated_delta_rule_decode,
        "gated_delta_rule_decode_pretranspose": decode.gated_delta_rule_decode_pretranspose,
        "gated_delta_rule_mtp": decode.gated_delta_rule_mtp,
    },
    "gdn_decode_bf16_state": _BF16_STATE,
    "gdn_kernels": {
        **_BF16_STATE,
        "gated_delta_rule_mtp_wy_output_only": partial(
            bf16_state.gated_delta_rule_mtp, disable_state_update=True
        ),
    },
    "gdn_kernels.gdn_decode_bf16_state": _BF16_STATE,
}


def register(package: str) -> None:
    """Call it while `package` is imported. Python imports it before its modules, and then finds them."""
    for path, functions in MODULES.items():
        parent, _, name = f"{package}.{path}".rpartition(".")
        module = module_from_spec(ModuleSpec(f"{parent}.{name}", None))
        vars(module).update(functions, __all__=list(functions))
        sys.modules[module.__name__] = module
        setattr(sys.modules[parent], name, module)
