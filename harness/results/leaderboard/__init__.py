"""Rankings, worked out from stored results."""
