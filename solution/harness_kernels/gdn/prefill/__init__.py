"""Prefill of packed sequences."""
