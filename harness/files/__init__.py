"""Reading and writing files as people keep them, safe text, and where the caches are."""
