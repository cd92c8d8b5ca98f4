"""The indexer in Triton: every GPU's listing of short rows, and the portable path for long ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common import gpus
from ...common.counters import arrives_last, counters_on
from ...common.portable import loop_bound
from ..sizes import INDEX_HEADS, INDEX_SIZE, PAGE_SIZE, TOP_K

_LISTED_PAGES = 16  # by one program
_PROGRAMS_PER_MULTIPROCESSOR = 8  # most belong to short rows, and end at once
_LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _list_pages(table, chosen, length, columns, first, PAGES: tl.constexpr, PAGE: tl.constexpr):
    """The table is read whatever the length is, so that the two travel together."""
    column, offset = first + tl.arange(0, PAGES)[:, None], tl.arange(0, PAGE)[None, :]
    page = tl.load(table + column, column < columns, 0)
    token = column * PAGE + offset
    tl.store(chosen + token, tl.where((token < length) & (column < columns), page * PAGE + offset, -1))


@triton.jit(do_not_specialize=["columns"])
def list_tokens(
    lengths, table,  # [B], [B, columns] int32
    chosen,  # [B, TOP_K] int32
    columns,
    PAGES: tl.constexpr, PAGE: tl.constexpr, TOP_K: tl.constexpr,
):  # fmt: skip
    """chosen[t] = table[t // PAGE] * PAGE + t % PAGE for t < length, then -1."""
    row = tl.program_id(0).to(tl.int64)
    length, first = tl.load(lengths + row), tl.program_id(1) * PAGES
    _list_pages(table + row * columns, chosen + row * TOP_K, length, columns, first, PAGES, PAGE)


@triton.jit
def _load_ranks(ranks, token, length, PAGE: tl.constexpr):
    """The last page is filled up with the lowest rank, so that loads are wide."""
    return tl.load(ranks + token, token < (length + PAGE - 1) // PAGE * PAGE, _LOWEST)


@triton.jit
def _find_cut(ranks, length, PAGE: tl.constexpr, TOP_K: tl.constexpr, HELD: tl.constexpr):
    """A rank that TOP_K tokens or more reach, and how many beat it, which is TOP_K or fewer.

    It is found by halving. The first HELD ranks stay in registers meanwhile.
    """
    held = _load_ranks(ranks, tl.arange(0, HELD), length, PAGE)
    cut, step = tl.full([], _LOWEST, tl.int64), tl.full([], 2**31, tl.int64)
    above = tl.zeros([], tl.int32)
    while step > 0:
        least = (cut + step).to(tl.int32)
        count = tl.sum((held >= least).to(tl.int32))
        for start in range(HELD, loop_bound(length), HELD):
            count += tl.sum(
                (_load_ranks(ranks, start + tl.arange(0, HELD), length, PAGE) >= least).to(tl.int32)
            )
        # With exactly enough, the cut lies just below them.
        cut += tl.where(count > TOP_K, step, tl.where(count == TOP_K, step - 1, 0))
        above = tl.where(count <= TOP_K, count, above)
        step = tl.where(count == TOP_K, 0, step // 2)
    return cut.to(tl.int32), above


@triton.jit
def _select(
    ranks,
    table,
    chosen,
    length,
    PAGE: tl.constexpr,
    TOP_K: tl.constexpr,
    HELD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write what lies above the cut, and then the earliest tokens that lie on it."""
    cut, above = _find_cut(ranks, length, PAGE, TOP_K, HELD)
    written, tied = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, loop_bound(length), BLOCK):
        token = start + tl.arange(0, BLOCK)
        rank = _load_ranks(ranks, token, length, PAGE)
        rows = tl.load(table + token // PAGE, token < length, 0) * PAGE + token % PAGE
        wins, ties = rank > cut, (rank == cut) & (token < length)
        both = wins.to(tl.int32) + (ties.to(tl.int32) << 16)  # two counts in one sum
        before, total = tl.cumsum(both, 0) - both, tl.sum(both)
        place = tl.where(wins, written + (before & 0xFFFF), above + tied + (before >> 16))
        tl.store(chosen + place, rows, (wins | ties) & (place < TOP_K))
        written, tied = written + (total & 0xFFFF), tied + (total >> 16)


@triton.jit(do_not_specialize=["columns", "pages"])
def top_k(
    lengths, table,  # [B], [B, columns] int32
    chosen,  # [B, TOP_K] int32
    q,  # [B, HEADS, SIZE] e4m3
    keys, scales,  # the cache as e4m3 and as fp32
    weights,  # [B, HEADS] fp32
    ranks,  # [B, columns * PAGE] int32, scratch: integers that are ordered as the scores are
    counters,  # [B]; unused if a row has one program
    columns, pages,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, TOP_K: tl.constexpr,
    HELD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Choose a row's TOP_K best by score[t] = sum(weights * relu(q @ key[t] * scale[t])).

    The row's programs take its pages in turn, and the last to finish selects.
    """
    row, own, programs = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    length = tl.minimum(tl.load(lengths + row), columns * PAGE)
    table += row * columns
    chosen += row * TOP_K
    ranks += row * columns * PAGE
    if length <= TOP_K:
        if own == 0:
            _list_pages(table, chosen, length, columns, 0, TOP_K // PAGE, PAGE)
    else:
        heads, channels, offsets = row * HEADS + tl.arange(0, HEADS), tl.arange(0, SIZE), tl.arange(0, PAGE)
        # Hopper's FP8 products keep too few bits for a cut near zero, so both operands become fp16.
        queries = tl.load(q + heads[None, :] * SIZE + channels[:, None]).to(tl.float16)
        weight = tl.load(weights + heads)
        for column in range(loop_bound(own), loop_bound(tl.cdiv(length, PAGE)), loop_bound(programs)):
            page = tl.minimum(tl.maximum(tl.load(table + column), 0), pages - 1)
            start = page.to(tl.int64) * (PAGE * (SIZE + 4))
            key = tl.load(keys + start + offsets[:, None] * SIZE + channels[None, :]).to(tl.float16)
            scale = tl.load(scales + (start + PAGE * SIZE) // 4 + offsets)
            score = tl.sum(tl.maximum(tl.dot(key, queries) * scale[:, None], 0.0) * weight[None, :], 1)
            bits, token = (score + 0.0).to(tl.int32, bitcast=True), column * PAGE + offsets  # -0 + 0 is 0
            tl.store(ranks + token, tl.where(token < length, bits ^ ((bits >> 31) & 0x7FFFFFFF), _LOWEST))
        tl.debug_barrier()
        last = programs == 1
        if programs > 1:
            last = arrives_last(counters + row, programs)
        if last:
            _select(ranks, table, chosen, length, PAGE, TOP_K, HELD, BLOCK)


def launch_listing(lengths: Tensor, table: Tensor, chosen: Tensor) -> None:
    grid = (len(table), TOP_K // PAGE_SIZE // _LISTED_PAGES)
    with torch.cuda.device_of(table):
        list_tokens[grid](
            lengths, table, chosen, table.shape[1], _LISTED_PAGES, PAGE_SIZE, TOP_K, num_warps=8
        )


def launch(lengths: Tensor, table: Tensor, chosen: Tensor, q: Tensor, cache: Tensor, weights: Tensor) -> None:
    batch, columns = table.shape
    keys, scales = cache.view(torch.float8_e4m3fn), cache.view(torch.float32)
    ranks = table.new_empty((batch, columns * PAGE_SIZE))
    programs = min(
        triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * gpus.gpu_of(table.device).multiprocessors, batch), columns
    )
    counters = counters_on(table.device)
    with torch.cuda.device_of(table):
        top_k[batch, programs](
            lengths, table, chosen, q, keys, scales, weights, ranks, counters, columns, len(cache),
            INDEX_HEADS, INDEX_SIZE, PAGE_SIZE, TOP_K, HELD=8192, BLOCK=2048, num_warps=8, num_stages=2,
        )  # fmt: skip
