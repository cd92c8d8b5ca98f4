"""What a dataset update changed, and what it broke."""
