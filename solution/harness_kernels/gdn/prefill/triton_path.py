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

from ...common.indexing import find_sequence, find_slot, padded, sequence_start, strides_of, within
from ...common.portable import dot, interpreted, loop_bound, narrow, store
from ..gates import log_decay, write_strength
from ..tiling import most_rows
from .job import CHUNK, LOG_DECAY_FLOOR, Prefill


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


@triton.jit
def _tokens_before(prefix_lens, STRIDE: tl.constexpr, sequence):
    """Chunks are cut at multiples of C from there, so that every checkpoint falls at the end of one."""
    if prefix_lens is None:
        return tl.zeros((), tl.int64)
    else:
        return tl.maximum(tl.load(prefix_lens + sequence * STRIDE).to(tl.int64), 0)


@triton.jit(do_not_specialize=["tokens", "slots", "sequences"])
def prepare_chunks(
    q, k, g, beta, A_log, dt_bias, cu_seqlens, prefix_lens,
    mixers,   # [H, slots, 2, C, C] fp32: diag(d) T and scale (Q K^T * D) T
    factors,  # [H, slots, 3, C] fp32: what multiplies the rows of K S^T and of Q S^T; e_last, repeated
    scale, tokens, slots, sequences,
    Q: tl.constexpr, KEY: tl.constexpr, G: tl.constexpr, BETA: tl.constexpr,  # strides
    A_LOG: tl.constexpr, DT_BIAS: tl.constexpr, OFFSETS: tl.constexpr, PREFIX: tl.constexpr,
    HQ: tl.constexpr, HK: tl.constexpr, H: tl.constexpr, K: tl.constexpr,
    C: tl.constexpr, SPARE: tl.constexpr,
    G_IS_LOG: tl.constexpr, BETA_IS_LOGIT: tl.constexpr, NORMALISE: tl.constexpr, FLOOR: tl.constexpr,
):  # fmt: skip
    """One program per query head and chunk slot, which is a tile of `find_sequence`."""
    slot = tl.program_id(0) // HQ
    query_head = (tl.program_id(0) % HQ).to(tl.int64)
    key_head = query_head // (HQ // HK)
    sequence, start, end, offset = find_sequence(cu_seqlens, OFFSETS[0], sequences, tokens, slot, C, SPARE)
    first = start + offset - _tokens_before(prefix_lens, PREFIX[0], sequence) % C
    if (offset < 0) | (first >= end):
        return

    index = tl.arange(0, C)
    i, j = index[:, None], index[None, :]
    token = first + index
    live = (token >= start) & (token < end)
    channel = tl.arange(0, padded(K)).to(tl.int64)[None, :]
    real = live[:, None] & within(channel, K)
    keys = tl.load(k + token[:, None] * KEY[0] + key_head * KEY[1] + channel * KEY[2], real, 0.0)
    queries = tl.load(q + token[:, None] * Q[0] + query_head * Q[1] + channel * Q[2], real, 0.0)
    key_scale = _inverse_norms(keys, NORMALISE)
    query_scale = scale * _inverse_norms(queries, NORMALISE)
    key_key = dot(keys, tl.trans(keys)) * key_scale[:, None] * key_scale[None, :]
    query_key = dot(queries, tl.trans(keys)) * query_scale[:, None] * key_scale[None, :]

    for member in range(H // HQ):
        head = query_head * (H // HQ) + member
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
        to_output = dot(query_key * decay, solve) * strength[None, :]

        place = head * slots + slot
        tl.store(mixers + place * (2 * C * C) + (i * C + j), to_state)
        tl.store(mixers + place * (2 * C * C) + (C * C + i * C + j), to_output)
        tl.store(factors + place * (3 * C) + index, tl.exp(running) * key_scale)
        tl.store(factors + place * (3 * C) + C + index, tl.exp(running) * query_scale)
        tl.store(factors + place * (3 * C) + 2 * C + index, tl.exp(last))


@triton.jit
def _state_rows(pool, STRIDES: tl.constexpr, slot, head, row, channel):
    return pool + (slot * STRIDES[0] + head * STRIDES[1] + row[:, None] * STRIDES[2] + channel * STRIDES[3])


@triton.jit
def _add_updates(state, update, keys):
    """Updates along similar keys nearly cancel, so their sum needs two short terms for each."""
    if keys.dtype == tl.bfloat16:
        high = narrow(update, tl.bfloat16)
    else:
        high = (update.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)  # TF32
    return dot(narrow(update - high.to(tl.float32), keys.dtype), keys, dot(high, keys, state))


@triton.jit(do_not_specialize=["tokens", "slots", "source_count", "target_count", "saved_count", "entries"])
def scan_chunks(
    q, k, v, out, cu_seqlens, source, target, read_slots, write_slots,
    saved, saved_starts, saved_slots, prefix_lens,  # the job's checkpoints
    mixers, factors, tokens, slots, source_count, target_count, saved_count, entries,
    Q: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, OUT: tl.constexpr,  # strides
    OFFSETS: tl.constexpr, SOURCE: tl.constexpr, TARGET: tl.constexpr,
    READ: tl.constexpr, WRITE: tl.constexpr,
    SAVED: tl.constexpr, SAVED_STARTS: tl.constexpr, SAVED_SLOTS: tl.constexpr, PREFIX: tl.constexpr,
    HQ: tl.constexpr, HK: tl.constexpr, HV: tl.constexpr, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    C: tl.constexpr, SPARE: tl.constexpr, ROWS: tl.constexpr, EVERY: tl.constexpr, ZERO_EMPTY: tl.constexpr,
):  # fmt: skip
    """Rows of S are independent, so a program carries ROWS rows of one head through one sequence."""
    # S and its updates can pass fp16's range. TF32 holds both them and fp16 inputs.
    OPERAND: tl.constexpr = tl.bfloat16 if k.dtype.element_ty == tl.bfloat16 else tl.float32
    program = tl.program_id(0)
    sequence = (program // (V // ROWS * H)).to(tl.int64)
    head = (program // (V // ROWS) % H).to(tl.int64)
    row = (program % (V // ROWS) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    channel = tl.arange(0, padded(K)).to(tl.int64)[None, :]
    real = within(channel, K)
    index = tl.arange(0, C)
    start = sequence_start(cu_seqlens, OFFSETS[0], sequence, tokens)
    end = sequence_start(cu_seqlens, OFFSETS[0], sequence + 1, tokens)

    state = tl.zeros((ROWS, padded(K)), tl.float32)
    if source is not None:
        read, known = find_slot(read_slots, sequence * READ[0], source_count, sequence)
        state = tl.load(_state_rows(source, SOURCE, read, head, row, channel), known & real, 0.0)
        state = state.to(tl.float32)
    if ZERO_EMPTY:
        state = tl.where(end > start, state, 0.0)

    before = _tokens_before(prefix_lens, PREFIX[0], sequence)
    lead = (before % C).to(tl.int32)  # rows of the first chunk that lie before the sequence
    first = start - lead
    token = index.to(tl.int64)[:, None]
    q += first * Q[0] + head // (H // HQ) * Q[1] + (token * Q[0] + channel * Q[2])
    k += first * KEY[0] + head // (H // HK) * KEY[1] + (token * KEY[0] + channel * KEY[2])
    v += first * VALUE[0] + head // (H // HV) * VALUE[1] + (token * VALUE[0] + row[None, :] * VALUE[2])
    out += first * OUT[0] + head * OUT[1] + (token * OUT[0] + row[None, :] * OUT[2])
    slot = head * slots + start // C + SPARE * sequence
    mixers += slot * (2 * C * C) + (index[:, None] * C + index[None, :])
    factors += slot * (3 * C)
    length = tl.where(end > start, end - first, 0).to(tl.int32)
    for chunk in range(loop_bound(tl.cdiv(length, C))):
        step = tl.cast(chunk, tl.int64) * C
        live = index[:, None] < length - chunk * C
        if prefix_lens is not None:
            live &= index[:, None] >= lead - chunk * C
        keys = tl.load(k + step * KEY[0], live & real, 0.0).to(OPERAND)
        queries = tl.load(q + step * Q[0], live & real, 0.0).to(OPERAND)
        values = tl.load(v + step * VALUE[0], live, 0.0)
        to_state = tl.load(mixers + step * (2 * C))
        to_output = tl.load(mixers + step * (2 * C) + C * C)
        key_factor = tl.load(factors + step * 3 + index[None, :])
        query_factor = tl.load(factors + step * 3 + C + index[None, :])
        kept = tl.load(factors + step * 3 + 2 * C + row[:, None] % C)

        entering = narrow(state, OPERAND)
        residual = tl.trans(values).to(tl.float32) - key_factor * dot(entering, tl.trans(keys))
        state = _add_updates(kept * state, dot(residual, tl.trans(to_state)), keys)
        output = dot(residual, tl.trans(to_output), query_factor * dot(entering, tl.trans(queries)))
        store(out + step * OUT[0], tl.trans(output), live)

        if saved is not None:
            position = before - lead + step + C
            if (position % EVERY == 0) & (step + C <= length):
                entry = tl.load(saved_starts + sequence * SAVED_STARTS[0]).to(tl.int64)
                entry += position // EVERY - before // EVERY - 1
                if saved_slots is not None:
                    entry = tl.load(
                        saved_slots + entry * SAVED_SLOTS[0], (entry >= 0) & (entry < entries), -1
                    )
                    entry = entry.to(tl.int64)
                if (entry >= 0) & (entry < saved_count):
                    store(_state_rows(saved, SAVED, entry, head, row, channel), state, real)

    if target is not None:
        write, keep = find_slot(write_slots, sequence * WRITE[0], target_count, sequence)
        store(_state_rows(target, TARGET, write, head, row, channel), state, keep & real)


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


def gpu_tiling(key_size: int, element_bytes: int) -> Tiling:
    """Each stage holds a chunk of q and k in shared memory, of which some GPUs have only 99 KiB."""
    row_bytes = padded(key_size) * element_bytes
    return Tiling(stages=3 if row_bytes <= 256 else 2 if row_bytes <= 512 else 1)


def plan(job: Prefill, tiling: Tiling) -> list[Launch]:
    """The two launches, with their scratch memory: 8.4 KiB per chunk and head."""
    tokens, heads, value_size = job.out.shape
    query_heads, key_heads, value_heads = (x.shape[1] for x in (job.q, job.k, job.v))
    key_size, sequences = job.k.shape[2], len(job.cu_seqlens) - 1
    saved, every, saved_starts, saved_slots, prefix_lens = job.checkpoints or (None, 0, None, None, None)
    spare = 1 if prefix_lens is None else 2
    slots = tokens // tiling.chunk + spare * sequences
    mixers = job.v.new_empty((heads, slots, 2, tiling.chunk, tiling.chunk), dtype=torch.float32)
    factors = job.v.new_empty((heads, slots, 3, tiling.chunk), dtype=torch.float32)
    read = (job.q, job.k, job.g, job.beta, job.A_log, job.dt_bias, job.cu_seqlens, prefix_lens)
    prepare = (
        *read, mixers, factors, float(job.scale), tokens, slots, sequences, *(strides_of(x, 1) for x in read),
        query_heads, key_heads, heads, key_size, tiling.chunk, spare,
        job.g_is_log, job.beta_is_logit, job.normalise, LOG_DECAY_FLOOR,
    )  # fmt: skip
    tensors = (
        job.q, job.k, job.v, job.out, job.cu_seqlens, job.source, job.target, job.read_slots, job.write_slots,
        saved, saved_starts, saved_slots, prefix_lens,
    )  # fmt: skip
    counts = [0 if x is None else len(x) for x in (job.source, job.target, saved, saved_slots)]
    scan = (
        *tensors, mixers, factors, tokens, slots, *counts, *(strides_of(x, 1) for x in tensors),
        query_heads, key_heads, value_heads, heads, key_size, value_size,
        tiling.chunk, spare, tiling.rows, every, job.zero_empty,
    )  # fmt: skip
    prepare_options = {"num_warps": tiling.prepare_warps, "num_stages": 1}
    scan_options = {"num_warps": tiling.scan_warps, "num_stages": tiling.stages}
    return [
        Launch(prepare_chunks, slots * query_heads, prepare, prepare_options),
        Launch(scan_chunks, sequences * heads * (value_size // tiling.rows), scan, scan_options),
    ]


def launch(job: Prefill, tiling: Tiling | None = None) -> None:
    if not job.v.is_cuda or interpreted():
        # Warps are nothing to the interpreter, and with few a tile compiles slowly.
        tiling = tiling or Tiling(rows=most_rows(job.v.shape[2]), stages=1, scan_warps=8, prepare_warps=8)
        for step in plan(job, tiling):
            step.kernel[(step.programs,)](*step.arguments, **step.options)
        return
    # Triton takes longer to look a kernel up than the first one takes to run, so both are found first.
    with torch.cuda.device(job.v.device):
        steps = plan(job, tiling or gpu_tiling(job.k.shape[2], job.k.element_size()))
        compiled = [s.kernel.warmup(*s.arguments, grid=(s.programs,), **s.options) for s in steps]
        runners = [kernel[(s.programs, 1, 1)] for kernel, s in zip(compiled, steps, strict=True)]
        stream = torch.cuda.current_stream().cuda_stream
        addressed = [[x.data_ptr() if isinstance(x, Tensor) else x for x in s.arguments] for s in steps]
        for runner, arguments in zip(runners, addressed, strict=True):
            runner(*arguments, stream=stream)
