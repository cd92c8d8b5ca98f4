"""Attention over the chosen tokens."""
