"""FlashInfer's `gdn_kernels`."""

from harness_kernels.gdn.gdn_kernels import (
    gated_delta_rule,
    gated_delta_rule_mtp,
    gated_delta_rule_mtp_wy_output_only,
)

__all__ = ["gated_delta_rule", "gated_delta_rule_mtp", "gated_delta_rule_mtp_wy_output_only"]
