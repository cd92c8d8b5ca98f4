"""The open libraries' sparse attention and indexer, each at its best, for dsa.py.

A peer takes a definition's inputs, does all that a server would have done beforehand, and returns the call.
Written against flashinfer-python 0.7.8, vllm 0.24.0, sglang 0.5.15 and nvidia-cudnn-frontend 1.35.1.
"""

import runpy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

Call = Callable[[], Tensor]


class Peer(NamedTuple):
    packages: tuple[str, ...]
    prepare: Callable[..., Call | None]  # None where it does not apply


@cache
def _baseline() -> dict[str, Any]:
    return runpy.run_path(
        str(Path(__file__).parents[2] / "solution/baselines/wrappers/flashinfer_attention.py")
    )


def _valid_first(indices: Tensor) -> tuple[Tensor, Tensor]:
    """The indices with their padding moved to the end, and how many of each row are valid."""
    order = (indices < 0).to(torch.int8).argsort(dim=1, stable=True)
    return indices.gather(1, order), (indices >= 0).sum(1, dtype=torch.int32)


def flashinfer(q_nope: Tensor, *others: Any) -> Call:
    lse = q_nope.new_empty(q_nope.shape[:2], dtype=torch.float32)
    launch = _baseline()["plan"](q_nope, *others, torch.empty_like(q_nope), lse)
    return lambda: launch()[0]


def flash_attention(
    q_nope: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor, indices: Tensor, scale: float, *, splits: int
) -> Call | None:
    """Every cache row is a page of one token. With 0 `splits` it chooses their number."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    if splits > 1 and len(indices) > 64:  # which fill the GPU without
        return None
    table, counts = _valid_first(indices)
    tokens, heads, width = q_pe.shape
    starts, longest = torch.arange(tokens + 1, dtype=torch.int32, device=table.device), int(counts.max())
    schedule = get_scheduler_metadata(
        tokens, 1, longest, heads, 1, width, counts,
        headdim_v=ckv.shape[2], cu_seqlens_q=starts, page_size=1, num_splits=splits,
    )  # fmt: skip
    keys, values = (x.flatten(0, 1)[:, None, None] for x in (kpe, ckv))
    return partial(
        flash_attn_varlen_func, q_pe, keys, values, 1, starts, longest,
        seqused_k=counts, q_v=q_nope, softmax_scale=scale, block_table=table.clamp_min(0),
        out=torch.empty_like(q_nope), scheduler_metadata=schedule, num_splits=splits, fa_version=3,
    )  # fmt: skip


def flash_mla(q_nope: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor, indices: Tensor, scale: float) -> Call:
    """It takes one joined cache, and no fewer than 64 heads."""
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    rows, counts = _valid_first(indices)
    heads = q_nope.shape[1]
    queries = torch.cat([q_nope, q_pe], 2).tile(1, 64 // heads, 1)
    joined = torch.cat([ckv, kpe], 2).flatten(0, 1)[:, None]
    return lambda: flash_mla_sparse_fwd(queries, joined, rows[:, None], scale, topk_length=counts)[0][
        :, :heads
    ]


def cudnn(q_nope: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor, indices: Tensor, scale: float) -> Call:
    """It takes one joined cache."""
    from cudnn import DSA

    rows, counts = _valid_first(indices)
    inputs = torch.cat([q_nope, q_pe], 2), torch.cat([ckv, kpe], 2).flatten(0, 1), rows
    plan = DSA.SparseAttentionForward(*inputs, sample_topk_length=counts, softmax_scale=scale)
    plan.compile()
    peaks, lse = (q_nope.new_empty(q_nope.shape[:2], dtype=torch.float32) for _ in range(2))
    out = torch.empty_like(q_nope)
    return lambda: plan.execute(*inputs, topk_length=counts, out=out, max_logits=peaks, lse=lse)[0]


def _sglang_choice(scores: Call, lengths: Tensor, table: Tensor) -> Call:
    from sglang.jit_kernel.dsv4.topk import plan_topk_v2, topk_transform_512_v2

    plan, chosen = plan_topk_v2(lengths), table.new_empty(len(table), 2048)

    def call() -> Tensor:
        topk_transform_512_v2(scores(), lengths, table, chosen, 64, plan)
        return chosen

    return call


def deepgemm_and_sglang(q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor, table: Tensor) -> Call:
    from vllm.third_party import deep_gemm

    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths[:, None], 64, deep_gemm.get_num_sms())
    inputs = (q[:, None], pages.view(torch.uint8), weights, lengths[:, None], table, schedule)
    scores = partial(deep_gemm.fp8_paged_mqa_logits, *inputs, 64 * table.shape[1], clean_logits=False)
    return _sglang_choice(scores, lengths, table)


def sglang_alone(q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor, table: Tensor) -> Call | None:
    """It reads no score of a row that fits the output, so such a table needs none computed."""
    unread = weights.new_empty(len(table), 2048)
    return _sglang_choice(lambda: unread, lengths, table) if table.shape[1] <= 32 else None


ATTENTION = {
    "FlashInfer": Peer(("flashinfer",), flashinfer),
    "cuDNN": Peer(("cudnn",), cudnn),
    "FlashMLA": Peer(("vllm",), flash_mla),
    **{
        f"FlashAttention-3/{splits or 'auto'}": Peer(("vllm",), partial(flash_attention, splits=splits))
        for splits in (0, 1, 32)
    },
}
INDEXER = {
    "DeepGEMM+SGLang": Peer(("vllm", "sglang"), deepgemm_and_sglang),
    "SGLang": Peer(("vllm", "sglang"), sglang_alone),
}
