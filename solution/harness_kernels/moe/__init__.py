"""DeepSeek-V3's mixture of experts, in FP8 with block scales."""

from .api import fp8_block_scale_moe

__all__ = ["fp8_block_scale_moe"]
