"""The status that each call of cuda-bindings returns before its results."""

from typing import Any


def checked(status: Any, *results: Any) -> Any:
    if int(status) != 0:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return results[0] if len(results) == 1 else results
