"""Operators in a running model: their calls captured as workloads, and sent to the kernels that passed."""
