"""Dataset folders and the hub: loading and checks."""
