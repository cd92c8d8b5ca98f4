"""From what the user names to a packed solution."""
