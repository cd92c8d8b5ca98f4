"""Whether anyone else holds a tensor's memory. If a solution does, a later call may write over the output.

A tensor's Python object has one more reference while C++ holds the tensor, so that count covers both.
"""

from sys import getrefcount
from typing import Any

import torch

storage_of, storage_users = torch._C._storage_address, torch._C._storage_Use_Count  # type: ignore[attr-defined]


def is_unshared(tensors: list[Any], index: int) -> bool:
    """Whether the list is the only way to that tensor's memory. A name for it would be one more reference."""
    x = tensors[index]
    if getrefcount(x) == ONE_NAME + 1 and storage_users(storage_of(x)) == 1:
        return True
    del x
    return _holders(tensors, index) in _UNSHARED


def is_borrowed(x: torch.Tensor) -> bool:
    """Memory from NumPy or DLPack, whose other users torch does not count."""
    return not x.untyped_storage().resizable()


def _holders(tensors: list[Any], index: int) -> tuple[int, ...]:
    """The counts of references to the tensor, its storage, and the tensor that it is a view of."""
    x = tensors[index]
    storage, base = x.untyped_storage(), x._base
    counts = getrefcount(x), getrefcount(storage), storage_users(storage_of(x))
    return counts if base is None else (*counts, getrefcount(base))


def _counts_of_new_tensors() -> tuple[int, set[tuple[int, ...]]]:
    """They depend on the versions of Python and torch."""
    with torch.inference_mode(False):
        x = torch.empty(1, device="cpu")
        new = [torch.empty(1, device="cpu"), torch.empty(1, device="cpu").view(1)]
    return getrefcount(x), {_holders(new, 0), _holders(new, 1)}


ONE_NAME, _UNSHARED = _counts_of_new_tensors()
