"""Whose fault a failure is. Only facts count: an exception's type and frames, and what this machine is."""
