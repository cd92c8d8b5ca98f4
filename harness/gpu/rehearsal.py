"""CUDA loads each family of torch's kernels on first use, in about 20 ms. Threads can get that done early."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

Operation = Callable[[Tensor], object]

# What the checks in each process use. An operation missing here is only slower, once.
CANDIDATE: Sequence[Operation] = (
    lambda x: x.equal(x.clone()),
    Tensor.sum,
    lambda x: torch.cat([x, x]),
    Tensor.zero_,
)
REFEREE: Sequence[Operation] = (
    torch.linalg.vector_norm,
    *CANDIDATE,
    Tensor.nan_to_num,
    Tensor.isfinite,
    Tensor.max,
    Tensor.double,
    Tensor.sigmoid,
    lambda x: x.where(x > 0, x),
    lambda x: x - x,
    lambda x: x / x,
    lambda x: x.int() & 1,
)


@contextmanager
def rehearsing(operations: Sequence[Operation], device: str) -> Iterator[None]:
    """While the block runs. Errors are dropped: the real work will meet and report them."""
    with ThreadPoolExecutor(4) as threads:
        for operation in operations if device != "cpu" else ():
            threads.submit(_rehearse, operation)
        yield


def _rehearse(operation: Operation) -> None:
    operation(torch.empty(8, device="cuda"))
