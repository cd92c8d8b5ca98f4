"""The contest entry for gdn_prefill_*_k_last, in destination-passing style."""

from typing import Any

from torch import Tensor

from .prefill.dispatch import launch
from .prefill.job import Prefill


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
