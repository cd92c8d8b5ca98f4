"""Gated DeltaNet: decode, prefill and multi-token verification, with states laid out [.., V, K]."""
