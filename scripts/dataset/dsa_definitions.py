"""Our definitions of DeepSeek Sparse Attention's two operators, as the JSON objects a dataset holds.

Names, axes, argument order and behaviour are FlashInfer-Bench's, so a solution runs on either dataset.
"""

from scripts.dataset.definition_parts import Json, const, tensor, var

ATTENTION = "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64"
INDEXER = "dsa_topk_indexer_fp8_h64_d128_topk2048_ps64"
TOP_K, PAGE_SIZE = 2048, 64

_ATTENTION_REFERENCE = """\
import math

import torch


@torch.no_grad()
def run(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    ckv, kpe = ckv_cache.flatten(0, 1), kpe_cache.flatten(0, 1)
    output = torch.empty_like(q_nope)
    lse = torch.empty(q_nope.shape[:2], device=q_nope.device)
    for token, indices in enumerate(sparse_indices):
        rows = indices[indices != -1]  # With none, the sums below are zeros and -inf.
        values = ckv[rows].float()
        x = sm_scale * (q_nope[token].float() @ values.T + q_pe[token].float() @ kpe[rows].float().T)
        output[token] = x.softmax(dim=1) @ values
        lse[token] = x.logsumexp(dim=1) / math.log(2)
    return output, lse
"""

_INDEXER_REFERENCE = """\
import torch

TOP_K = 2048


@torch.no_grad()
def run(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table):
    page_size, width = k_index_cache_fp8.shape[1], q_index_fp8.shape[2]
    chosen = seq_lens.new_full((len(seq_lens), TOP_K), -1)
    for row, length in enumerate(seq_lens.tolist()):
        pages = block_table[row, : -(-length // page_size)]
        keys, scales = k_index_cache_fp8[pages].flatten(1).tensor_split([page_size * width], dim=1)
        keys = keys.reshape(-1, width).view(torch.float8_e4m3fn).float()
        keys *= scales.reshape(-1, 4).view(torch.float32)
        scores = (keys[:length] @ q_index_fp8[row].float().T).relu() @ weights[row]
        best = scores.topk(min(length, TOP_K)).indices
        chosen[row, : len(best)] = pages[best // page_size] * page_size + best % page_size
    return chosen
"""

_CACHE_AXES = {
    "page_size": const(PAGE_SIZE, "Tokens in a page of the cache."),
    "topk": const(TOP_K, "The most tokens that a query attends to."),
    "num_pages": var("Pages in the cache."),
}


def _attention() -> Json:
    heads, rows = ["num_tokens", "num_qo_heads"], ["num_pages", "page_size"]
    indices = "Rows of the cache, as page * page_size + offset. -1 is padding; a repeat counts again."
    return {
        "name": ATTENTION,
        "description": "Each query token attends to its own choice of rows of a compressed (MLA) cache.",
        "op_type": "dsa_paged",
        "tags": ["model:deepseek-v3.2", "sparse:topk"],
        "axes": {
            "num_tokens": var("Query tokens."),
            "num_qo_heads": const(16, "Heads, which all share the keys."),
            "head_dim_ckv": const(512, "Channels of a compressed key, which is also the value."),
            "head_dim_kpe": const(64, "Channels of a key's positional part."),
            **_CACHE_AXES,
        },
        "inputs": {
            "q_nope": tensor([*heads, "head_dim_ckv"], "bfloat16", "Queries for the compressed keys."),
            "q_pe": tensor([*heads, "head_dim_kpe"], "bfloat16", "Queries for the positional parts."),
            "ckv_cache": tensor([*rows, "head_dim_ckv"], "bfloat16", "Compressed keys."),
            "kpe_cache": tensor([*rows, "head_dim_kpe"], "bfloat16", "Positional parts."),
            "sparse_indices": tensor(["num_tokens", "topk"], "int32", indices),
            "sm_scale": tensor(None, "float32", "Multiplies the scores before the softmax."),
        },
        "outputs": {
            "output": tensor([*heads, "head_dim_ckv"], "bfloat16", "Compressed keys, averaged by attention."),
            "lse": tensor(heads, "float32", "log2 of the sum of exp(score)."),
        },
        "reference": _ATTENTION_REFERENCE,
    }


def _indexer() -> Json:
    heads = ["batch_size", "num_index_heads"]
    pages = ["num_pages", "page_size", "kv_cache_num_heads", "head_dim_with_scale"]
    cache = "Bytes. A page holds all of its keys as e4m3, and then a float32 scale for each."
    chosen = "Rows of the cache, as page * page_size + offset, in any order, and then -1."
    return {
        "name": INDEXER,
        "description": "Chooses each sequence's best tokens by the sum over heads of weight * relu(q . key).",
        "op_type": "dsa_paged",
        "tags": ["stage:indexer", "model:deepseek-v3.2", "sparse:topk", "quant:fp8"],
        "axes": {
            "batch_size": var("Sequences."),
            "max_num_pages": var("Columns of the page table."),
            "num_index_heads": const(64, "Heads, which all share the keys."),
            "index_head_dim": const(128, "Channels of a query or key."),
            "kv_cache_num_heads": const(1, "Heads of the cache."),
            "head_dim_with_scale": const(132, "Bytes of the cache for each token."),
            **_CACHE_AXES,
        },
        "inputs": {
            "q_index_fp8": tensor([*heads, "index_head_dim"], "float8_e4m3fn", "One query a sequence."),
            "k_index_cache_fp8": tensor(pages, "int8", cache),
            "weights": tensor(heads, "float32", "Each head's weight, of either sign."),
            "seq_lens": tensor(["batch_size"], "int32", "Tokens of each sequence."),
            "block_table": tensor(["batch_size", "max_num_pages"], "int32", "Each sequence's pages."),
        },
        "outputs": {"topk_indices": tensor(["batch_size", "topk"], "int32", chosen)},
        "reference": _INDEXER_REFERENCE,
    }


def definitions() -> list[Json]:
    return [_attention(), _indexer()]
