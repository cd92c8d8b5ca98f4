"""One call of the MoE, as every path takes it."""

from typing import NamedTuple

from torch import Tensor

BLOCK = 128  # values that share a scale, along each axis of a weight and along a token
FP8_MAX = 448.0


class Sizes(NamedTuple):
    """All but the number of tokens."""

    hidden: int
    intermediate: int
    experts: int
    local_experts: int
    groups: int
    kept_groups: int
    top_k: int


class Job(NamedTuple):
    """Checked arguments, named as in `fp8_block_scale_moe`. Every tensor is contiguous."""

    logits: Tensor
    bias: Tensor
    x: Tensor
    x_scale: Tensor
    w1: Tensor
    w1_scale: Tensor
    w2: Tensor
    w2_scale: Tensor
    output: Tensor
    first_expert: int
    factor: float
    sizes: Sizes

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def most_pairs(self) -> int:
        """A pair is a token and a local expert that it chose."""
        return self.tokens * min(self.sizes.top_k, self.sizes.local_experts)
