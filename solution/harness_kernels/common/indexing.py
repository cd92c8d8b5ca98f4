"""How kernels find their data: strides, slots of a pool, and sequences of a packed batch."""

import triton
import triton.language as tl
from torch import Tensor


def strides_of(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    return (0,) * rank if tensor is None else tensor.stride()


@triton.constexpr_function
def padded(size):
    """A tile's sides are powers of two."""
    return triton.next_power_of_2(size)


@triton.jit
def within(index, SIZE: tl.constexpr):
    """index < SIZE, for an index below `padded(SIZE)`. It costs nothing where there is no padding."""
    return tl.full(index.shape, True, tl.int1) if padded(SIZE) == SIZE else index < SIZE


@triton.jit
def tile_offsets(index, STRIDE: tl.constexpr):
    """For an index below 256. 32-bit offsets fold into the load instructions, so widen only when needed."""
    return index * STRIDE if STRIDE < 2**22 else index.to(tl.int64) * STRIDE


@triton.jit
def find_slot(slots, offset, slot_count, default):
    """The pool slot at slots[offset], or `default` without a table, and whether it lies in the pool."""
    if slots is None:
        return default, tl.full((), True, tl.int1)
    else:
        slot = tl.load(slots + offset).to(tl.int64)
        # Triton's interpreter gives a comparison its operands' type, and cannot broadcast that as a mask.
        return slot, tl.where((slot >= 0) & (slot < slot_count), True, False)


@triton.jit
def sequence_start(cu_seqlens, STRIDE: tl.constexpr, sequence, tokens):
    """Held within the tokens, so that a bad offset cannot lead outside a tensor."""
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence * STRIDE).to(tl.int64), 0), tokens)


@triton.jit
def find_sequence(
    cu_seqlens, STRIDE: tl.constexpr, sequences, tokens, tile, BLOCK: tl.constexpr, SPARE: tl.constexpr
):
    """The sequence that owns a tile of BLOCK tokens, its start and end, and the tile's first token within it.

    Sequence n owns the tiles from cu_seqlens[n] // BLOCK + SPARE * n on. One spare tile always leaves it
    enough, and two do if it starts part way into its first.
    """
    low = tile * 0
    high = low + sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = sequence_start(cu_seqlens, STRIDE, middle, tokens) // BLOCK + SPARE * middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    start = sequence_start(cu_seqlens, STRIDE, low, tokens)
    end = sequence_start(cu_seqlens, STRIDE, low + 1, tokens)
    return low, start, end, (tile - SPARE * low - start // BLOCK) * BLOCK
