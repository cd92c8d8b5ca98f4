"""The top-k indexer: the library function, and the entry for dsa_topk_indexer_*_ps64."""

import torch
from torch import Tensor

from ...common.checks import check_runnable, expect, expect_contiguous
from ...common.gpus import require_fp8
from ...common.ops import mutating_op
from ..sizes import INDEX_HEADS, INDEX_SIZE, PAGE_SIZE, TOP_K
from . import cuda_path, triton_path

_INT32 = (torch.int32,)


@mutating_op("topk_indexer", mutates=("chosen",))
def _choose(
    q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, chosen: Tensor
) -> None:
    check_runnable(table.device)
    require_fp8(table.device, "topk_indexer")
    if not len(table):
        return
    lengths, table = lengths.contiguous(), table.contiguous()
    if table.shape[1] * PAGE_SIZE <= TOP_K or not len(cache):  # no row can be long enough to need scores
        triton_path.launch_listing(lengths, table, chosen)
    else:
        tensors = (lengths, table, chosen, q.contiguous(), cache, weights.contiguous())
        (cuda_path if cuda_path.supports(*tensors) else triton_path).launch(*tensors)


def topk_indexer(
    q_index_fp8: Tensor,  # [B, 64, 128] e4m3
    k_index_cache_fp8: Tensor,  # [pages, 64, 1, 132] bytes: a page is 64 x 128 e4m3, then 64 fp32 scales
    weights: Tensor,  # [B, 64] fp32
    seq_lens: Tensor,  # [B] int32
    block_table: Tensor,  # [B, most pages] int32
    topk_indices: Tensor | None = None,  # [B, 2048] int32
) -> Tensor:
    """Each sequence's 2048 best tokens as cache rows (page * 64 + offset), in no order, then -1.

        score[t] = sum over heads of weights[h] * relu(q[h] @ key[t] * scale[t])

    Of equal scores the earlier token wins. A length is held between 0 and what the table has pages for.
    """
    expect("q_index_fp8", q_index_fp8, ("batch", INDEX_HEADS, INDEX_SIZE), (torch.float8_e4m3fn,))
    batch, device = q_index_fp8.shape[0], q_index_fp8.device
    pages = ("pages", PAGE_SIZE, 1, INDEX_SIZE + 4)
    expect_contiguous("k_index_cache_fp8", k_index_cache_fp8, pages, (torch.int8, torch.uint8), device)
    expect("weights", weights, (batch, INDEX_HEADS), (torch.float32,), device)
    expect("seq_lens", seq_lens, (batch,), _INT32, device)
    expect("block_table", block_table, (batch, "most pages"), _INT32, device)
    if topk_indices is None:
        topk_indices = seq_lens.new_empty((batch, TOP_K))
    expect_contiguous("topk_indices", topk_indices, (batch, TOP_K), _INT32, device)
    _choose(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table, topk_indices)
    return topk_indices
