"""Selects workloads, plans jobs, and runs them in one loop."""
