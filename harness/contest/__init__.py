"""The contest's rules as data."""
