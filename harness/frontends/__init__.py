"""The ways in. Each is built from the commands' options, calls `Bench` and shows its report."""
