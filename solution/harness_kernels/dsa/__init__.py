"""DeepSeek Sparse Attention: the indexer that chooses 2048 tokens, and the attention over them."""

from .attention.api import sparse_attention
from .indexer.api import topk_indexer

__all__ = ["sparse_attention", "topk_indexer"]
