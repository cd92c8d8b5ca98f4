"""Rankings and comparisons, worked out from stored results."""
