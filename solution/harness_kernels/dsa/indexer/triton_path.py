"""The indexer in Triton: every GPU's listing of short rows, and the portable path for long ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.portable import loop_bound
from ..sizes import INDEX_HEADS, INDEX_SIZE, PAGE_SIZE, TOP_K

_LISTED_PAGES = 16  # by one program
_SCORES_AT_ONCE = 4096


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
def _count_from(ranks, length, least, BLOCK: tl.constexpr):
    count = tl.zeros([], tl.int32)
    for start in range(0, loop_bound(length), BLOCK):
        token = start + tl.arange(0, BLOCK)
        reached = (token < length) & (tl.load(ranks + token, token < length, 0) >= least)
        count += tl.sum(reached.to(tl.int32))
    return count


@triton.jit
def _select(ranks, table, chosen, length, PAGE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Find the cut bit by bit, then write what lies above it, and the earliest tokens that lie on it."""
    cut, step = tl.full([], -(2**31), tl.int64), tl.full([], 2**31, tl.int64)
    for _ in range(32):
        cut += tl.where(_count_from(ranks, length, cut + step, BLOCK) >= TOP_K, step, 0)
        step //= 2
    ties_wanted = TOP_K - _count_from(ranks, length, cut + 1, BLOCK)
    written = tl.zeros([], tl.int32)
    for start in range(0, loop_bound(length), BLOCK):
        token = start + tl.arange(0, BLOCK)
        rank = tl.load(ranks + token, token < length, 0)
        ties = ((token < length) & (rank == cut)).to(tl.int32)
        wins = (token < length) & ((rank > cut) | ((rank == cut) & (tl.cumsum(ties, 0) <= ties_wanted)))
        rows = tl.load(table + token // PAGE, wins, 0) * PAGE + token % PAGE
        tl.store(chosen + written + tl.cumsum(wins.to(tl.int32), 0) - 1, rows, wins)
        written += tl.sum(wins.to(tl.int32))
        ties_wanted -= tl.sum(ties)


@triton.jit(do_not_specialize=["columns", "pages"])
def top_k(
    lengths, table,  # [B], [B, columns] int32
    chosen,  # [B, TOP_K] int32
    q,  # [B, HEADS, SIZE] e4m3
    keys, scales,  # the cache as e4m3 and as fp32
    weights,  # [B, HEADS] fp32
    ranks,  # [B, columns * PAGE] int32, scratch: integers that are ordered as the scores are
    columns, pages,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program chooses a row's TOP_K best by score[t] = sum(weights * relu(q @ key[t] * scale[t]))."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + row), columns * PAGE)
    table += row * columns
    chosen += row * TOP_K
    ranks += row * columns * PAGE
    if length <= TOP_K:
        _list_pages(table, chosen, length, columns, 0, TOP_K // PAGE, PAGE)
    else:
        heads, channels, offsets = row * HEADS + tl.arange(0, HEADS), tl.arange(0, SIZE), tl.arange(0, PAGE)
        # Hopper's FP8 products keep too few bits for a cut near zero, so both operands become fp16.
        queries = tl.load(q + heads[None, :] * SIZE + channels[:, None]).to(tl.float16)
        weight = tl.load(weights + heads)
        for column in range(loop_bound(tl.cdiv(length, PAGE))):
            page = tl.minimum(tl.maximum(tl.load(table + column), 0), pages - 1)
            start = page.to(tl.int64) * (PAGE * (SIZE + 4))
            key = tl.load(keys + start + offsets[:, None] * SIZE + channels[None, :]).to(tl.float16)
            scale = tl.load(scales + (start + PAGE * SIZE) // 4 + offsets)
            score = tl.sum(tl.maximum(tl.dot(key, queries) * scale[:, None], 0.0) * weight[None, :], 1)
            bits = (score + 0.0).to(tl.int32, bitcast=True)  # -0 + 0 is 0
            tl.store(ranks + column * PAGE + offsets, bits ^ ((bits >> 31) & 0x7FFFFFFF))
        tl.debug_barrier()
        _select(ranks, table, chosen, length, PAGE, TOP_K, BLOCK)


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
    with torch.cuda.device_of(table):
        top_k[(batch,)](
            lengths, table, chosen, q, keys, scales, weights, ranks, columns, len(cache),
            INDEX_HEADS, INDEX_SIZE, PAGE_SIZE, TOP_K, _SCORES_AT_ONCE, num_warps=4, num_stages=1,
        )  # fmt: skip
