"""The indexer, which chooses the tokens."""
