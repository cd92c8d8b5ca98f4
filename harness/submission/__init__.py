"""From source files to a tagged submission."""
