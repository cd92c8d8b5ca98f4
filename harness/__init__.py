"""Judge, time, rank and submit GPU kernels for FlashInfer-Bench."""

__version__ = "0.1.0"
