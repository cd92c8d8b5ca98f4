"""The GPUs that Triton kernels can be compiled for."""

# The most shared memory that one block may have. The compiler does not check it; the launch does.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
TARGETS = [f"sm_{number}" for number in SHARED_KIB]
