"""FlashInfer's `gdn_kernels.gdn_decode_bf16_state`."""

from harness_kernels.gdn.gdn_decode_bf16_state import gated_delta_rule, gated_delta_rule_mtp

__all__ = ["gated_delta_rule", "gated_delta_rule_mtp"]
