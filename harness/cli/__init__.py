"""The commands. Each parses, calls a Bench method and prints its report."""
