"""Dataset folders and the hub: loading, checks and diffs."""
