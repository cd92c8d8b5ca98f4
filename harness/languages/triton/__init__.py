"""Triton: interpreted, compiled for other GPUs, and autotuned. Only here are its private names used."""
