"""Every result, with its provenance, in SQLite."""

from harness.store.results import Store

__all__ = ["Store"]
