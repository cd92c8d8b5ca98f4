"""Why a solution is wrong, and why it is slow."""
