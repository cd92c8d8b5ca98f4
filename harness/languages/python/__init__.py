"""Solutions in Python, and in the languages that it hosts."""
