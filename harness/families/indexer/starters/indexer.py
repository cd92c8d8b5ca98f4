"""The top-k indexer: a plain kernel to build on.

The kernel scores the tokens, and torch chooses among them. A fast entry does both in one launch.
"""

import torch
import triton
import triton.language as tl

TOP_K = 2048
WARPS = 4


@triton.jit
def score_page(
    q, keys, scales, weights, seq_lens, block_table, scores, rows,
    H: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """score = the sum over heads of weight * relu(q . key * scale), for one page of one sequence.

    `keys` and `scales` are the same memory: a page holds [PAGE, D] e4m3 values, then [PAGE] float32 scales.
    Past the sequence's end, the score is -inf and the row -1.
    """
    sequence, column = tl.program_id(0).to(tl.int64), tl.program_id(1)
    entry, length = sequence * tl.num_programs(1) + column, tl.load(seq_lens + sequence)
    tokens, heads, d = tl.arange(0, PAGE), sequence * H + tl.arange(0, H)[:, None], tl.arange(0, D)
    valid = column * PAGE + tokens < length

    score, row = tl.full([PAGE], -float("inf"), tl.float32), tl.full([PAGE], -1, tl.int32)
    if column * PAGE < length:
        page = tl.load(block_table + entry)
        start = page.to(tl.int64) * PAGE * (D + 4)  # in bytes
        key = tl.load(keys + start + tokens[None, :] * D + d[:, None]).to(tl.float16)
        scale = tl.load(scales + (start + PAGE * D) // 4 + tokens)
        products = tl.dot(tl.load(q + heads * D + d[None, :]).to(tl.float16), key) * scale[None, :]
        score = tl.where(valid, tl.sum(tl.maximum(products, 0) * tl.load(weights + heads), axis=0), score)
        row = tl.where(valid, page * PAGE + tokens, row)
    tl.store(scores + entry * PAGE + tokens, score)
    tl.store(rows + entry * PAGE + tokens, row)


def run(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table):
    (batch, columns), page_size = block_table.shape, k_index_cache_fp8.shape[1]
    scores, rows = (x.new_empty(batch, columns * page_size) for x in (weights, block_table))
    keys, scales = (k_index_cache_fp8.view(dtype) for dtype in (torch.float8_e4m3fn, torch.float32))
    score_page[batch, columns](
        q_index_fp8, keys, scales, weights, seq_lens, block_table, scores, rows,
        *q_index_fp8.shape[1:], page_size, num_warps=WARPS,
    )  # fmt: skip
    best = rows.gather(1, scores.topk(min(TOP_K, scores.shape[1])).indices)
    return torch.nn.functional.pad(best, (0, TOP_K - best.shape[1]), value=-1)
