"""Right Triton kernels of three families at tiny sizes, and one-line bugs to plant in them.

`scripts/checks/debug.py` runs `debug` on each, from start to finish.
"""

from dataclasses import dataclass

import toys
from harness.dataset.load import open_dataset
from harness.schema.definition import Definition

_IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"

GEMM = """
@triton.jit
def gemm(a, b, bias, c, M, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, K)
    x = tl.load(a + m * K + k[None, :], mask=m < M, other=0)
    w = tl.load(b + n * K + k[:, None], mask=n < N, other=0)
    total = tl.dot(x, w) + tl.load(bias + n, mask=n < N)
    tl.store(c + m * N + n, total, mask=(m < M) & (n < N))


def run(a, b, bias, c):
    M, N = c.shape
    gemm[triton.cdiv(M, 16), triton.cdiv(N, 32)](a, b, bias, c, M, N, a.shape[1], 16, 32)
"""

ATTENTION = """
@triton.jit
def attend(q_nope, q_pe, ckv, kpe, indices, out, lse, scale, T, H: tl.constexpr, D: tl.constexpr,
           P: tl.constexpr, TOPK: tl.constexpr):
    token = tl.program_id(0)
    head, d, p = tl.arange(0, H)[:, None], tl.arange(0, D)[None, :], tl.arange(0, P)[None, :]
    rows = tl.load(indices + token * TOPK + tl.arange(0, TOPK))[:, None]
    q = tl.load(q_nope + (token * H + head) * D + d)
    values = tl.load(ckv + rows * D + d, mask=rows >= 0, other=0)
    scores = tl.dot(q, values.T)
    scores += tl.dot(tl.load(q_pe + (token * H + head) * P + p), tl.load(kpe + rows * P + p, rows >= 0, 0).T)
    scores = tl.where(rows.T >= 0, scores * scale, -float("inf"))
    top = tl.max(scores, 1, keep_dims=True)
    weights = tl.exp(scores - top)
    total = tl.sum(weights, 1, keep_dims=True)
    result = tl.dot(weights, values.to(tl.float32), input_precision="ieee") / total
    tl.store(out + (token * H + head) * D + d, result)
    tl.store(lse + token * H + head, (top + tl.log(total)) * 1.4426950408889634)


def run(q_nope, q_pe, ckv, kpe, indices, scale, out, lse):
    T, H, D = out.shape
    attend[(T,)](q_nope, q_pe, ckv, kpe, indices, out, lse, scale, T, H, D, q_pe.shape[2], indices.shape[1])
"""

PREFILL = """
@triton.jit
def prefill(q, k, v, state, A_log, a, dt_bias, b, offsets, scale, out, new_state,
            HK: tl.constexpr, HV: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr):
    sequence = tl.program_id(0)
    start, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    head = tl.arange(0, HV)[:, None, None]
    row, column = tl.arange(0, D)[None, :, None], tl.arange(0, D)[None, None, :]
    key_head = head // (HV // HK)
    at = (sequence * HV + head) * D * D + row * D + column
    S = first = tl.load(state + at)
    rate, bias = tl.exp(tl.load(A_log + head)), tl.load(dt_bias + head)
    for chunk in range(start, end, CHUNK):
        for t in range(chunk, tl.minimum(chunk + CHUNK, end)):
            key = tl.load(k + (t * HK + key_head) * D + column).to(tl.float32)
            query = tl.load(q + (t * HK + key_head) * D + column).to(tl.float32) * scale
            beta = tl.sigmoid(tl.load(b + t * HV + head).to(tl.float32))
            S *= tl.exp(-rate * tl.log(1 + tl.exp(tl.load(a + t * HV + head).to(tl.float32) + bias)))
            S += beta * (tl.load(v + (t * HV + head) * D + row) - tl.sum(S * key, 2, keep_dims=True)) * key
            tl.store(out + (t * HV + head) * D + row, tl.sum(S * query, 2, keep_dims=True))
    tl.store(new_state + at, tl.where(end > start, S, 0))


def run(q, k, v, state, A_log, a, dt_bias, b, offsets, scale, out, new_state):
    state = torch.zeros_like(new_state) if state is None else state
    sizes = k.shape[1], v.shape[1], k.shape[2], 4
    prefill[(len(new_state),)](q, k, v, state, A_log, a, dt_bias, b, offsets, scale, out, new_state, *sizes)
"""


def _bundled(name, **sizes):
    record = open_dataset("bundled").definitions[name].model_dump()
    for axis, size in sizes.items():
        record["axes"][axis]["value"] = size
    return Definition.model_validate(record)


def definition_of(kernel):
    """With the sizes to run it at."""
    if kernel == GEMM:
        reference = "def run(a, b, bias):\n    return (a.float() @ b.float().T + bias).half()\n"
        inputs = {"a": ("float16", "M", "K"), "b": ("float16", "N", "K"), "bias": ("float32", "N")}
        output = {"c": ("float16", "M", "N")}
        return toys.definition(reference, inputs, output, op_type="gemm", axes={"N": 80, "K": 32}), {"M": 53}
    if kernel == ATTENTION:
        name = "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64"
        return _bundled(name, head_dim_ckv=32, head_dim_kpe=16, topk=32), {"num_tokens": 3, "num_pages": 2}
    return _bundled("gdn_prefill_qk4_v8_d128_k_last", head_size=16), {"total_seq_len": 19, "num_seqs": 2}


@dataclass(frozen=True)
class Bug:
    kernel: str
    right: str
    wrong: str
    patterns: set[str]  # none where no pattern is true of the error

    @property
    def source(self):
        assert self.kernel.count(self.right) == 1, self.right
        return _IMPORTS + self.kernel.replace(self.right, self.wrong)


def right_source(kernel):
    return _IMPORTS + kernel


_FP8 = ".to(tl.float8e4nv).to(tl.float32)"
_CHUNKS = "    for chunk in range(start, end, CHUNK):\n"

BUGS = {
    "gemm: the grid rounds M down": Bug(GEMM, "triton.cdiv(M, 16)", "M // 16", {"tail"}),
    "gemm: the grid rounds N down": Bug(GEMM, "triton.cdiv(N, 32)", "N // 32", {"tail"}),
    "gemm: a mask is off by one": Bug(GEMM, "mask=(m < M) &", "mask=(m < M - 1) &", {"one-slice"}),
    "gemm: stored column-major": Bug(GEMM, "c + m * N + n", "c + m + n * M", {"permuted"}),
    "gemm: b read as [K, N]": Bug(GEMM, "b + n * K + k[:, None]", "b + n + k[:, None] * N", {"permuted"}),
    "gemm: no bias": Bug(GEMM, " + tl.load(bias + n, mask=n < N)", "", {"ignores-input"}),
    "gemm: every tile reads the first rows": Bug(GEMM, "a + m * K", "a + m % BM * K", {"after-boundary"}),
    "gemm: operands in fp8": Bug(GEMM, "tl.dot(x, w)", f"tl.dot(x{_FP8}, w{_FP8})", {"precision"}),
    "attention: lse in base e": Bug(ATTENTION, " * 1.4426950408889634", "", {"scaled"}),
    "attention: a shift of the exponent is left in lse": Bug(
        ATTENTION, "tl.exp(scores - top)", "tl.exp(scores - top + 3)", {"offset"}
    ),
    "attention: lse stored by head": Bug(
        ATTENTION, "lse + token * H + head", "lse + head * T + token", {"permuted"}
    ),
    "attention: no positional part": Bug(ATTENTION, "scores += tl.dot", "tl.dot", {"ignores-input"}),
    "attention: every token reads the first indices": Bug(
        ATTENTION, "indices + token * TOPK", "indices", {"after-boundary"}
    ),
    "attention: the last head is masked": Bug(
        ATTENTION, "d, result)", "d, result, head < H - 1)", {"one-slice"}
    ),
    "attention: weights in e5m2": Bug(
        ATTENTION, "tl.dot(weights,", "tl.dot(weights.to(tl.float8e5).to(tl.float32),", {"precision"}
    ),
    "prefill: scaled twice": Bug(PREFILL, " * scale", " * scale * scale", {"scaled"}),
    "prefill: the state is stored key axis first": Bug(
        PREFILL, "new_state + at,", "new_state + at + (column - row) * (D - 1),", {"permuted"}
    ),
    "prefill: the state is not carried between chunks": Bug(
        PREFILL, _CHUNKS, _CHUNKS + "        S = first\n", {"after-boundary"}
    ),
    "prefill: only whole chunks": Bug(
        PREFILL, "(start, end, CHUNK)", "(start, end - CHUNK + 1, CHUNK)", {"tail"}
    ),
    "prefill: no dt_bias": Bug(PREFILL, " + bias)", ")", {"ignores-input"}),
}

# Bugs whose errors have none of the patterns, small ones above all: they must not be put down to rounding.
SHAPELESS = {
    "gemm: half of the bias": Bug(GEMM, "+ tl.load(bias", "+ 0.5 * tl.load(bias", set()),
    "attention: exp2 for exp": Bug(ATTENTION, "tl.exp(scores - top)", "tl.exp2(scores - top)", set()),
    "attention: the scale is a little off": Bug(
        ATTENTION, "scores * scale,", "scores * scale * 1.06,", set()
    ),
    "prefill: key heads are tiled, not repeated": Bug(PREFILL, "head // (HV // HK)", "head % HK", set()),
    "prefill: the delta term is dropped": Bug(PREFILL, " - tl.sum(S * key, 2, keep_dims=True))", ")", set()),
}
