"""Our own records, as plain data."""
