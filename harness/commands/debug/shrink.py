"""The smallest sizes at which a solution still fails in the same way."""

from harness.commands.debug.attempts import Attempt, Attempts
from harness.dataset.sizes import tensor_bytes

_MOST_ATTEMPTS = 60


def shrink(attempts: Attempts, failed: Attempt) -> Attempt:
    """Short axes go first: they count sequences, and a long one would be cut to leave those empty."""
    last = len(attempts.made) + _MOST_ATTEMPTS
    tried: set[tuple[int, ...]] = set()

    def first_failure(current: Attempt, axis: str, sizes: list[int]) -> Attempt | None:
        workload, smaller = current.job.workload, []
        for size in sizes if len(attempts.made) < last else ():
            other = attempts.resized(workload, {axis: size})
            if other and (key := tuple(other.axes.values())) not in tried:
                tried.add(key)
                if tensor_bytes(attempts.definition, other) < tensor_bytes(attempts.definition, workload):
                    smaller.append(other)
        return attempts.first_failure(smaller, failed.failure, keep=True)

    current, axes = failed, failed.job.workload.axes
    for axis in sorted(attempts.definition.var_axes, key=axes.__getitem__):
        # Failure need not grow with size, so climb from 1. Kernels break just past a power of two.
        size = current.job.workload.axes[axis]
        rungs = [n for n in (1, *(2**power + 1 for power in range(size.bit_length()))) if n < size]
        current = first_failure(current, axis, rungs) or current
        high = current.job.workload.axes[axis]
        low, probe = max((n for n in rungs if n < high), default=0), high - 1
        while low < probe:
            if found := first_failure(current, axis, [probe]):
                current, high = found, probe
            else:
                low = probe
            probe = (low + high) // 2
    return current
