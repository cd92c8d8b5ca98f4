"""Zeros through which the blocks of a launch count. Each leaves them zero, so none has to clear them."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

COUNT = 2**14


def counters_on(device: torch.device) -> Tensor:
    """COUNT zeros of int32, for launches on the device's current stream."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():  # a graph may be replayed on any stream
                return _of_stream(torch.cuda.current_stream())
    return torch.zeros(COUNT, dtype=torch.int32, device=device)


@functools.cache
def _of_stream(stream: torch.cuda.Stream) -> Tensor:
    """Allocated by another thread: while torch.compile warms up, this one's tensors lie in a graph's pool."""

    def allocate() -> Tensor:
        with torch.cuda.stream(stream):
            return torch.empty(COUNT, dtype=torch.int32, device=stream.device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(allocate).result().zero_()
