"""Varying a solution's constants to find its fastest form."""
