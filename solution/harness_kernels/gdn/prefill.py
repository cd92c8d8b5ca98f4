"""Prefill: the choice of kernel path, and the contest entry for gdn_prefill_*_k_last."""

from typing import Any

import torch
from torch import Tensor

from . import prefill_cuda, prefill_triton
from .prefill_job import Prefill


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
    if not portable and prefill_cuda.supports(job):
        prefill_cuda.launch(job)
    else:
        prefill_triton.launch(job)


def _contest_job(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    cu_seqlens: Tensor,
    scale: float | None,
    output: Tensor,
    new_state: Tensor,
) -> Prefill:
    scale = scale or k.shape[-1] ** -0.5
    gates = (a, b, A_log, dt_bias)
    job = Prefill(q, k, v, output, cu_seqlens, scale, *gates, state, new_state)
    return job._replace(beta_is_logit=True, zero_empty=True)


def run(*inputs_then_outputs: Any) -> None:
    launch(_contest_job(*inputs_then_outputs))


def run_triton(*inputs_then_outputs: Any) -> None:
    launch(_contest_job(*inputs_then_outputs), portable=True)
