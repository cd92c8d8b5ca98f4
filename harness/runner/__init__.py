"""Plans jobs and runs them on worker processes."""
