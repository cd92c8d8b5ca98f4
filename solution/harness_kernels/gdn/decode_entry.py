"""The contest entry for gdn_decode_*_k_last: one launch, destination-passing style."""

from torch import Tensor

from .decode.recurrent import advance


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None,
    output: Tensor,
    new_state: Tensor,
) -> None:
    advance(q, k, v, A_log, a, dt_bias, b, scale or k.shape[-1] ** -0.5, output, state, new_state)
