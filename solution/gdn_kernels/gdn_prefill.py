"""FlashInfer's `gdn_prefill`."""

from harness_kernels.gdn.gdn_prefill import chunk_gated_delta_rule

__all__ = ["chunk_gated_delta_rule"]
