"""FlashInfer's `gdn_kernels`."""

from functools import partial

from .gdn_decode_bf16_state import gated_delta_rule, gated_delta_rule_mtp

__all__ = ["gated_delta_rule", "gated_delta_rule_mtp", "gated_delta_rule_mtp_wy_output_only"]

gated_delta_rule_mtp_wy_output_only = partial(gated_delta_rule_mtp, disable_state_update=True)
