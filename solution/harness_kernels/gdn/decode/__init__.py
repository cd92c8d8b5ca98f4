"""Decode and multi-token verification."""
