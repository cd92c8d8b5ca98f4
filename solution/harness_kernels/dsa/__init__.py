"""DeepSeek Sparse Attention: the indexer that chooses 2048 tokens, and the attention over them."""

from .attention import sparse_attention
from .indexer import topk_indexer

__all__ = ["sparse_attention", "topk_indexer"]
