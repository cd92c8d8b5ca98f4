"""The files and records that the harness reads and writes. Imports nothing of ours, and no torch."""
