"""The open libraries' FP8 MoE, each at its best, for moe.py.

A peer takes each local expert's load and the definition's inputs, and returns the call. Knowing the loads
lets it size its buffers and its grid exactly, which a server could not. FlashInfer's kernel routes for all
three. Written against flashinfer-python 0.7.8 and vllm 0.24.0.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from scripts.bench import moe_glue
from scripts.bench.dsa_peers import Call, Peer

TOP_K, GROUPS, KEPT_GROUPS, BLOCK = 8, 8, 4, 128


class Inputs(NamedTuple):
    logits: Tensor
    bias: Tensor
    x: Tensor
    x_scale: Tensor
    w1: Tensor
    w1_scale: Tensor
    w2: Tensor
    w2_scale: Tensor
    first_expert: int
    factor: float


def route(given: Inputs) -> tuple[Tensor, Tensor]:
    """[tokens, TOP_K] each: the chosen experts and their weights."""
    from flashinfer.fused_moe import fused_topk_deepseek

    weights = given.logits.new_empty(len(given.x), TOP_K)
    chosen = torch.empty_like(weights, dtype=torch.int32)
    fused_topk_deepseek(given.logits, given.bias, GROUPS, KEPT_GROUPS, TOP_K, given.factor, weights, chosen)
    return chosen, weights


def flashinfer(loads: list[int], given: Inputs) -> Call:
    """It takes only bf16 tokens, which are made untimed, and rounds them to e4m3 again."""
    from flashinfer.fused_moe import cutlass_fused_moe

    wide = (given.x.float() * given.x_scale.T.repeat_interleave(BLOCK, 1)).bfloat16()
    output, local = torch.empty_like(wide), len(loads)

    def call() -> Tensor:
        cutlass_fused_moe(
            wide, *route(given), given.w1, given.w2, wide.dtype, [given.w1_scale, given.w2_scale],
            ep_size=len(given.bias) // local, ep_rank=given.first_expert // local, output=output,
            use_deepseek_fp8_block_scale=True,
        )  # fmt: skip
        return output

    return call


def _around(given: Inputs, buffers: moe_glue.Buffers, *products: Callable[[], object]) -> Call:
    """A whole MoE, from a library's two grouped products."""
    output = torch.empty_like(given.x, dtype=torch.bfloat16)

    def call() -> Tensor:
        chosen, weights = route(given)
        rows = moe_glue.dispatch(chosen, given.first_expert, given.x, given.x_scale, buffers)
        products[0]()
        moe_glue.activate(rows, buffers)
        products[1]()
        moe_glue.combine(rows, weights, buffers, output)
        return output

    return call


def deepgemm(loads: list[int], given: Inputs) -> Call:
    """Its masked products: every expert has a slab of as many rows, and a count of those in use."""
    from vllm.third_party.deep_gemm import m_grouped_fp8_gemm_nt_masked as product

    slab, typical = BLOCK * (max(loads) // BLOCK + 1), max(1, triton.cdiv(sum(loads), len(loads)))
    b = moe_glue.allocate(given.w2, len(loads), slab, [slab * expert for expert in range(len(loads))])
    return _around(
        given, b,
        lambda: product((b.x, b.x_scale.mT), (given.w1, given.w1_scale), b.both, b.counts, typical),
        lambda: product((b.inner, b.inner_scale.mT), (given.w2, given.w2_scale), b.shares, b.counts, typical),
    )  # fmt: skip


def vllm(loads: list[int], given: Inputs) -> Call:
    """Its Triton kernel gathers by a list of choices, in which each expert has whole tiles."""
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

    choices, few = len(given.x) * TOP_K, max(loads) <= 16
    config = {"BLOCK_SIZE_M": 16 if few else 64, "BLOCK_SIZE_N": BLOCK, "BLOCK_SIZE_K": BLOCK}
    config |= {"GROUP_SIZE_M": 1 if few else 32, "num_warps": 4, "num_stages": 4}
    height = config["BLOCK_SIZE_M"]
    tiles = [triton.cdiv(load, height) for load in loads]
    *starts, length = (height * count for count in accumulate(tiles, initial=0))
    b = moe_glue.allocate(given.w2, 1, choices, starts)
    b = b._replace(order=b.counts.new_full((max(length, 1),), choices))
    owners = b.counts.new_tensor([expert for expert, count in enumerate(tiles) for _ in range(count)] or [0])
    listed = b.counts.new_tensor([length])

    def product(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, result: Tensor) -> None:
        invoke_fused_moe_triton_kernel(
            x, w, result, x_scale.T, w_scale, None, b.order, owners, listed, False, choices // len(x), config,
            tl.bfloat16, True, False, False, False, False, [BLOCK, BLOCK],
        )  # fmt: skip

    return _around(
        given, b,
        lambda: product(given.x, given.x_scale, given.w1, given.w1_scale, b.both),
        lambda: product(b.inner[0], b.inner_scale[0], given.w2, given.w2_scale, b.shares),
    )  # fmt: skip


PEERS = {
    "DeepGEMM": Peer(("flashinfer", "vllm"), deepgemm),
    "FlashInfer": Peer(("flashinfer",), flashinfer),
    "vLLM": Peer(("flashinfer", "vllm"), vllm),
}
