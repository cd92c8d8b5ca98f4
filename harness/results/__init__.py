"""The store, which stored result counts, what a tie is, and scores."""
