"""Pure functions from tensors to findings."""
