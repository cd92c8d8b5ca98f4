"""The portable prefill path: one kernel prepares all chunks at once, a second scans each sequence.

For a chunk with rows Q, K, V, entering state S, running log decay G, e = exp(G) and d = exp(G_last - G):

    D = exp(G_i - G_j) for i >= j, else 0
    T = (I + strict_lower(diag(beta) (K K^T * D)))^-1 diag(beta)
    R = V - diag(e) K S^T
    O = scale * (diag(e) Q S^T + (Q K^T * D) T R)
    S = e_last S + (diag(d) T R)^T K

Only R, O and S depend on earlier chunks. The two matrices that multiply R are prepared beforehand.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.indexing import find_sequence, find_slot, sequence_start, strides_of
from .gates import log_decay, write_strength
from .prefill_job import CHUNK, LOG_DECAY_FLOOR, Prefill


@triton.jit
def _inverse_norms(x, NORMALISE: tl.constexpr):
    if NORMALISE:
        wide = x.to(tl.float32)
        return tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)
    else:
        return tl.full((x.shape[0],), 1.0, tl.float32)


@triton.jit
def _invert_unit_lower(lower, C: tl.constexpr):
    """(I + lower)^-1, doubling the inverted diagonal blocks. A power series overflows on similar keys."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0)).to(tl.float16)
    for level in tl.static_range(1, C.bit_length() - 1):
        joining = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(tl.float16)
        inverse += tl.dot(tl.dot(inverse, joining).to(tl.float16), inverse).to(tl.float16)
    return inverse.to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "slots", "sequences"])
def prepare_chunks(
    q, k, g, beta, A_log, dt_bias, cu_seqlens,
    mixers,   # [HV, slots, 2, C, C] fp32: diag(d) T and scale (Q K^T * D) T
    factors,  # [HV, slots, 3, C] fp32: what multiplies the rows of K S^T and of Q S^T; e_last, repeated
    scale, tokens, slots, sequences,
    Q: tl.constexpr, KEY: tl.constexpr, G: tl.constexpr, BETA: tl.constexpr,  # strides
    A_LOG: tl.constexpr, DT_BIAS: tl.constexpr, OFFSETS: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    G_IS_LOG: tl.constexpr, BETA_IS_LOGIT: tl.constexpr, NORMALISE: tl.constexpr, FLOOR: tl.constexpr,
):  # fmt: skip
    """One program per key head and chunk slot, which is a tile of `find_sequence`."""
    slot = tl.program_id(0) // HK
    key_head = (tl.program_id(0) % HK).to(tl.int64)
    _, start, end, within = find_sequence(cu_seqlens, OFFSETS[0], sequences, tokens, slot, C)
    first = start + within
    if (first < start) | (first >= end):
        return

    index = tl.arange(0, C)
    i, j = index[:, None], index[None, :]
    token = first + index
    live = token < end
    channel = tl.arange(0, K).to(tl.int64)[None, :]
    keys = tl.load(k + token[:, None] * KEY[0] + key_head * KEY[1] + channel * KEY[2], live[:, None], 0.0)
    queries = tl.load(q + token[:, None] * Q[0] + key_head * Q[1] + channel * Q[2], live[:, None], 0.0)
    key_scale = _inverse_norms(keys, NORMALISE)
    query_scale = scale * _inverse_norms(queries, NORMALISE)
    key_key = tl.dot(keys, tl.trans(keys)) * key_scale[:, None] * key_scale[None, :]
    query_key = tl.dot(queries, tl.trans(keys)) * query_scale[:, None] * key_scale[None, :]

    for member in range(HV // HK):
        head = key_head * (HV // HK) + member
        step = tl.zeros((C,), tl.float32)
        if g is not None:
            step = tl.load(g + token * G[0] + head * G[1], live, 1.0).to(tl.float32)
            if A_log is not None:
                step = log_decay(step, tl.load(A_log + head * A_LOG[0]), tl.load(dt_bias + head * DT_BIAS[0]))
            elif not G_IS_LOG:
                step = tl.log(step)
            step = tl.where(live, tl.where(step < FLOOR, FLOOR, step), 0.0)
        strength = tl.full((C,), 1.0, tl.float32)
        if beta is not None:
            strength = tl.load(beta + token * BETA[0] + head * BETA[1], live, 0.0).to(tl.float32)
            if BETA_IS_LOGIT:
                strength = write_strength(strength)

        running = tl.cumsum(step, 0)
        last = tl.sum(tl.where(index == C - 1, running, 0.0))
        decay = tl.exp(tl.where(i >= j, running[:, None] - running[None, :], -float("inf")))
        lower = tl.where(i > j, strength[:, None] * key_key * decay, 0.0)
        solve = _invert_unit_lower(lower, C)
        to_state = (tl.exp(last - running) * key_scale)[:, None] * solve * strength[None, :]
        to_output = tl.dot(query_key * decay, solve, input_precision="tf32") * strength[None, :]

        place = head * slots + slot
        tl.store(mixers + place * (2 * C * C) + (i * C + j), to_state)
        tl.store(mixers + place * (2 * C * C) + (C * C + i * C + j), to_output)
        tl.store(factors + place * (3 * C) + index, tl.exp(running) * key_scale)
        tl.store(factors + place * (3 * C) + C + index, tl.exp(running) * query_scale)
        tl.store(factors + place * (3 * C) + 2 * C + index, tl.exp(last))


@triton.jit(do_not_specialize=["tokens", "slots", "source_count", "target_count"])
def scan_chunks(
    q, k, v, out, cu_seqlens, mixers, factors, source, target, read_slots, write_slots,
    tokens, slots, source_count, target_count,
    Q: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, OUT: tl.constexpr,  # strides
    OFFSETS: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr,
    READ: tl.constexpr, WRITE: tl.constexpr,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    ROWS: tl.constexpr, ZERO_EMPTY: tl.constexpr,
):  # fmt: skip
    """Rows of S are independent, so a program carries ROWS rows of one head through one sequence."""
    program = tl.program_id(0)
    sequence = (program // (V // ROWS * HV)).to(tl.int64)
    head = (program // (V // ROWS) % HV).to(tl.int64)
    key_head = head // (HV // HK)
    row = (program % (V // ROWS) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    channel = tl.arange(0, K).to(tl.int64)[None, :]
    index = tl.arange(0, C)
    start = sequence_start(cu_seqlens, OFFSETS[0], sequence, tokens)
    end = sequence_start(cu_seqlens, OFFSETS[0], sequence + 1, tokens)

    state = tl.zeros((ROWS, K), tl.float32)
    if source is not None:
        read, known = find_slot(read_slots, sequence * READ[0], source_count, sequence)
        source += read * SOURCE[0] + head * SOURCE[1] + row[:, None] * SOURCE[2] + channel * SOURCE[3]
        state = tl.load(source, known, 0.0).to(tl.float32)
    if ZERO_EMPTY:
        state = tl.where(end > start, state, 0.0)

    token = index.to(tl.int64)[:, None]
    q += start * Q[0] + key_head * Q[1] + (token * Q[0] + channel * Q[2])
    k += start * KEY[0] + key_head * KEY[1] + (token * KEY[0] + channel * KEY[2])
    v += start * VALUE[0] + head * VALUE[1] + (token * VALUE[0] + row[None, :] * VALUE[2])
    out += start * OUT[0] + head * OUT[1] + (token * OUT[0] + row[None, :] * OUT[2])
    slot = head * slots + start // C + sequence
    mixers += slot * (2 * C * C) + (index[:, None] * C + index[None, :])
    factors += slot * (3 * C)
    length = (end - start).to(tl.int32)
    for chunk in range(tl.cdiv(length, C)):
        step = tl.cast(chunk, tl.int64) * C
        live = index[:, None] < length - chunk * C
        keys = tl.load(k + step * KEY[0], live, 0.0)
        queries = tl.load(q + step * Q[0], live, 0.0)
        values = tl.load(v + step * VALUE[0], live, 0.0)
        to_state = tl.load(mixers + step * (2 * C))
        to_output = tl.load(mixers + step * (2 * C) + C * C)
        key_factor = tl.load(factors + step * 3 + index[None, :])
        query_factor = tl.load(factors + step * 3 + C + index[None, :])
        kept = tl.load(factors + step * 3 + 2 * C + row[:, None] % C)

        narrow = state.to(keys.dtype)
        residual = tl.trans(values).to(tl.float32) - key_factor * tl.dot(narrow, tl.trans(keys))
        update = tl.dot(residual, tl.trans(to_state), input_precision="tf32")
        # Updates along similar keys nearly cancel, so their sum needs more than one 16-bit term each.
        high = update.to(keys.dtype)
        low = (update - high.to(tl.float32)).to(keys.dtype)
        state = tl.dot(low, keys, tl.dot(high, keys, kept * state))
        output = query_factor * tl.dot(narrow, tl.trans(queries))
        output = tl.dot(residual, tl.trans(to_output), output, input_precision="tf32")
        tl.store(out + step * OUT[0], tl.trans(output), live)

    if target is not None:
        write, keep = find_slot(write_slots, sequence * WRITE[0], target_count, sequence)
        target += write * TARGET[0] + head * TARGET[1] + row[:, None] * TARGET[2] + channel * TARGET[3]
        tl.store(target, state, keep)


class Tiling(NamedTuple):
    """Four warps or more select Hopper's and Blackwell's wide matrix instructions, with which Triton 3.6 is
    known to miscompile or race in recurrences like this one. Both kernels therefore stay at two."""

    rows: int = 16
    stages: int = 3
    scan_warps: int = 2
    prepare_warps: int = 2
    chunk: int = CHUNK


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, int]


def plan(job: Prefill, tiling: Tiling) -> list[Launch]:
    """The two launches, with their scratch memory: 8.4 KiB per chunk and value head."""
    tokens, value_heads, value_size = job.v.shape
    key_heads, key_size = job.k.shape[1:]
    sequences = len(job.cu_seqlens) - 1
    rows = min(tiling.rows, value_size)
    slots = tokens // tiling.chunk + sequences
    mixers = job.v.new_empty((value_heads, slots, 2, tiling.chunk, tiling.chunk), dtype=torch.float32)
    factors = job.v.new_empty((value_heads, slots, 3, tiling.chunk), dtype=torch.float32)
    read = (job.q, job.k, job.g, job.beta, job.A_log, job.dt_bias, job.cu_seqlens)
    prepare = (
        *read, mixers, factors, float(job.scale), tokens, slots, sequences, *(strides_of(x, 1) for x in read),
        key_heads, value_heads, key_size, tiling.chunk,
        job.g_is_log, job.beta_is_logit, job.normalise, LOG_DECAY_FLOOR,
    )  # fmt: skip
    streams = (job.q, job.k, job.v, job.out, job.cu_seqlens)
    states = (job.source, job.target, job.read_slots, job.write_slots)
    pool_sizes = [0 if pool is None else len(pool) for pool in (job.source, job.target)]
    scan = (
        *streams, mixers, factors, *states, tokens, slots, *pool_sizes,
        *(strides_of(x, 1) for x in (*streams, *states)),
        key_heads, value_heads, key_size, value_size, tiling.chunk, rows, job.zero_empty,
    )  # fmt: skip
    scan_options = {"num_warps": tiling.scan_warps, "num_stages": tiling.stages}
    return [
        Launch(
            prepare_chunks, slots * key_heads, prepare, {"num_warps": tiling.prepare_warps, "num_stages": 1}
        ),
        Launch(scan_chunks, sequences * value_heads * (value_size // rows), scan, scan_options),
    ]


def launch(job: Prefill, tiling: Tiling | None = None) -> None:
    if not job.v.is_cuda:
        # The interpreter's cost is per program. Warps are nothing to it, and with few a tile compiles slowly.
        for step in plan(job, tiling or Tiling(rows=job.v.shape[2], stages=1, scan_warps=8, prepare_warps=8)):
            step.kernel[(step.programs,)](*step.arguments, **step.options)
        return
    # Triton takes longer to look a kernel up than the first one takes to run, so both are found first.
    with torch.cuda.device(job.v.device):
        steps = plan(job, tiling or Tiling())
        compiled = [s.kernel.warmup(*s.arguments, grid=(s.programs,), **s.options) for s in steps]
        runners = [kernel[(s.programs, 1, 1)] for kernel, s in zip(compiled, steps, strict=True)]
        stream = torch.cuda.current_stream().cuda_stream
        addressed = [[x.data_ptr() if isinstance(x, Tensor) else x for x in s.arguments] for s in steps]
        for runner, arguments in zip(runners, addressed, strict=True):
            runner(*arguments, stream=stream)
