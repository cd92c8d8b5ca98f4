"""The choice of a path for one call."""

import torch
from torch import Tensor

from . import cuda_path, triton_path
from .job import Prefill


def _token_major(tensor: Tensor) -> Tensor:
    """Strides are compiled into the kernels, and those of other layouts change with the number of tokens."""
    if tensor.stride(0) == max(tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def launch(job: Prefill, portable: bool = False) -> None:
    """Run `job` on the current stream, without synchronising. Callers check shapes and types."""
    if len(job.cu_seqlens) < 2:
        return
    g, beta = (None if gate is None else _token_major(gate) for gate in (job.g, job.beta))
    job = job._replace(q=_token_major(job.q), k=_token_major(job.k), v=_token_major(job.v), g=g, beta=beta)
    if not portable and cuda_path.supports(job):
        cuda_path.launch(job)
    else:
        triton_path.launch(job)
