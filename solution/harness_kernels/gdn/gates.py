"""The two gates of the delta rule, for use inside kernels. Both return fp32 whatever they are given:
a gate rounded to 16 bits makes the state drift over a long decode."""

import triton
import triton.language as tl


@triton.jit
def log_decay(a, A_log, dt_bias):
    """-exp(A_log) * softplus(a + dt_bias): the log of the factor that the state keeps per token."""
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    small = tl.exp(-tl.abs(x))
    # log(1 + small) = 2 atanh(z) with z <= 1/3. The series is exact to fp32, keeps the slow decays that
    # 1 + small would round away, and is a shorter chain than a logarithm.
    z = small / (2.0 + small)
    w = z * z
    log1p = z * (2.0 + w * (2 / 3 + w * (2 / 5 + w * (2 / 7 + w * (2 / 9 + w * (2 / 11 + w * (2 / 13)))))))
    return -tl.exp(A_log.to(tl.float32)) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def write_strength(b):
    """beta = sigmoid(b): how much of the value stored under a key the token replaces."""
    return tl.sigmoid(b.to(tl.float32))
