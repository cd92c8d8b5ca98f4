"""Copies snapshots back into a pool. Indexing in PyTorch would need the host to drop the skipped rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.checks import check_runnable
from ...common.indexing import find_slot
from ...common.ops import mutating_op
from ...common.portable import store


@triton.jit(do_not_specialize=["slot_count"])
def copy_accepted(
    pool,              # [slot_count, *SHAPE]
    snapshots,         # [>= B, T, *SHAPE]
    slots, accepted,   # [B]
    slot_count,
    POOL: tl.constexpr, SNAPSHOT: tl.constexpr, TABLES: tl.constexpr,   # strides
    T: tl.constexpr, SHAPE: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """pool[slots[i]] = snapshots[i, accepted[i] - 1], where both exist."""
    request = tl.program_id(0).to(tl.int64) // TILES
    index = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    slot, in_pool = find_slot(slots, request * TABLES[0], slot_count, request)
    token = tl.load(accepted + request * TABLES[1]).to(tl.int64) - 1
    i = (index // (SHAPE[1] * SHAPE[2])).to(tl.int64)
    j, k = (index // SHAPE[2] % SHAPE[1]).to(tl.int64), (index % SHAPE[2]).to(tl.int64)
    mask = in_pool & (token >= 0) & (token < T) & (index < SHAPE[0] * SHAPE[1] * SHAPE[2])
    snapshots += (
        request * SNAPSHOT[0] + token * SNAPSHOT[1] + i * SNAPSHOT[2] + j * SNAPSHOT[3] + k * SNAPSHOT[4]
    )
    pool += slot * POOL[0] + i * POOL[1] + j * POOL[2] + k * POOL[3]
    store(pool, tl.load(snapshots, mask=mask), mask=mask)


@mutating_op("restore", mutates=("pool",))
def restore(pool: Tensor, snapshots: Tensor, slots: Tensor, accepted: Tensor) -> None:
    """A slot of `pool` has two or three axes."""
    check_runnable(pool.device)
    if pool.ndim == 3:
        pool, snapshots = pool[:, None], snapshots[:, :, None]
    block = 4096
    tiles = triton.cdiv(pool.shape[1:].numel(), block)
    if len(slots):
        with torch.cuda.device_of(pool):
            copy_accepted[(len(slots) * tiles,)](
                pool, snapshots, slots, accepted, len(pool),
                pool.stride(), snapshots.stride(), slots.stride() + accepted.stride(),
                snapshots.shape[1], tuple(pool.shape[1:]), tiles, block,
            )  # fmt: skip
