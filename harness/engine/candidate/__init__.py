"""The process that builds, calls and times one solution."""
