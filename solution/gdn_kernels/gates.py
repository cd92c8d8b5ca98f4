"""The two gates of the delta rule, for use inside kernels. Both return fp32 whatever they are given:
a gate rounded to 16 bits makes the state drift over a long decode."""

import triton
import triton.language as tl


@triton.jit
def log_decay(a, A_log, dt_bias):
    """-exp(A_log) * softplus(a + dt_bias): the log of the factor that the state keeps per token."""
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    small = tl.exp(-tl.abs(x))
    # 1 + small rounds away the slow decays, so those take the series of log1p.
    log1p = tl.where(small < 0.01, small * (1.0 - small * (0.5 - small * (1.0 / 3.0))), tl.log(1.0 + small))
    return -tl.exp(A_log.to(tl.float32)) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def write_strength(b):
    """beta = sigmoid(b): how much of the value stored under a key the token replaces."""
    return tl.sigmoid(b.to(tl.float32))
