"""Every result, with its provenance, in SQLite."""

from harness.results.store.results import Store

__all__ = ["Store"]
