"""The top-k indexer that chooses the tokens for sparse attention."""
