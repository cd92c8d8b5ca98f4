"""Reading and writing files as people keep them, safe text, running git, and where the caches are."""
