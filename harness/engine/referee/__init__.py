"""The process that draws inputs, runs the reference and drives candidates."""
