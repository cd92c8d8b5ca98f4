"""Prefill: the choice of kernel path, and the contest entry for gdn_prefill_*_k_last."""

from torch import Tensor

from . import prefill_triton
from .prefill_job import Prefill


def launch(job: Prefill) -> None:
    """Run `job` on the current stream, without synchronising. Callers check shapes and types."""
    if len(job.cu_seqlens) < 2:
        return
    prefill_triton.launch(job)


def run(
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
) -> None:
    scale = scale or k.shape[-1] ** -0.5
    gates = (a, b, A_log, dt_bias)
    launch(
        Prefill(
            q, k, v, output, cu_seqlens, scale, *gates, state, new_state, beta_is_logit=True, zero_empty=True
        )
    )
