"""Triton: interpreted, compiled for other GPUs, and autotuned. Only here are its private names used.

A solution in any Python-hosted language may launch Triton kernels, and Triton exists only on Linux. So
`runtime`, `blame`, `journal`, `own_kernels` and `interpreter` can be imported without it.
"""

COMPILER_PACKAGE = "triton.compiler"  # its errors wrap what it meets in a kernel, and declare no cause
DRIVER_MODULES = ("triton.runtime.driver", "triton.backends.driver", "triton.backends.nvidia.driver")
