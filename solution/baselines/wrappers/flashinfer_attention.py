"""FlashInfer's paged MLA as sparse attention: every cache row is a page of one token.

It plans on the host from each token's number of keys, so every call waits for the GPU, and that is timed.
"""

import functools
from collections.abc import Callable

import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from torch import Tensor


@functools.cache
def _wrapper(device: torch.device) -> BatchMLAPagedAttentionWrapper:
    backend = "fa3" if torch.cuda.get_device_capability(device)[0] == 9 else "fa2"
    workspace = torch.empty(128 << 20, dtype=torch.uint8, device=device)
    return BatchMLAPagedAttentionWrapper(workspace, backend=backend)


def plan(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    sparse_indices: Tensor,
    sm_scale: float,
    output: Tensor,
    lse: Tensor,
) -> Callable[[], object]:
    """The launch alone, which holds until the next plan."""
    indices = sparse_indices.cpu()
    valid = indices >= 0
    counts = valid.sum(1, dtype=torch.int32)
    starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = torch.arange(len(indices) + 1, dtype=torch.int32)
    wrapper = _wrapper(q_nope.device)
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(tokens, starts, indices[valid].to(q_nope.device), counts),
        num_heads=q_nope.shape[1],
        head_dim_ckv=q_nope.shape[2],
        head_dim_kpe=q_pe.shape[2],
        page_size=1,
        causal=False,
        sm_scale=sm_scale,
        q_data_type=q_nope.dtype,
        kv_data_type=ckv_cache.dtype,
        query_layout="split",
        kv_cache_layout="split",
        lse_mode="base2",
    )
    caches = tuple(cache.flatten(0, 1)[:, None] for cache in (ckv_cache, kpe_cache))
    return functools.partial(
        wrapper.run, query=(q_nope, q_pe), kv_cache=caches, out=output, lse=lse, return_lse=True
    )


def run(*inputs_then_outputs: Tensor) -> None:
    plan(*inputs_then_outputs)()
