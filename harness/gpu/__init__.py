"""Devices, and the timer."""
