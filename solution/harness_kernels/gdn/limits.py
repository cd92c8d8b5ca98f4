"""The head sizes, state types and slots that the kernels take."""

from collections import Counter

import torch
from torch import Tensor

STATES = (torch.float32, torch.bfloat16)
HEAD_SIZES = tuple(range(16, 257, 16))


def check_heads(key_heads: int, value_heads: int, *head_sizes: int) -> None:
    if key_heads < 1 or value_heads < 1 or value_heads % key_heads:
        raise ValueError(f"the {value_heads} value heads must be a multiple of the {key_heads} key heads")
    for size in head_sizes:
        if size not in HEAD_SIZES:
            raise ValueError(f"head size {size} is not supported; it must be a multiple of 16 up to 256")


def check_slots(slot_count: int, reads: Tensor, writes: Tensor | None, padding: bool = True) -> None:
    """Raise if a slot is past the pool, written twice, or written by one request while another reads it.

    `reads` is [B]; `writes` is [B] or [B, T], or None if the call writes nothing. With `padding`, a request
    with a negative read slot writes nothing. This waits for the GPU.
    """
    read_list = reads.tolist()
    write_lists = [] if writes is None else (writes[:, None] if writes.ndim == 1 else writes).tolist()
    written = [(request, slot) for request, slots in enumerate(write_lists) for slot in slots if slot >= 0]
    faults = [
        f"request {request} {verb} slot {slot}, past the pool's {slot_count} slots"
        for verb, pairs in (("reads", enumerate(read_list)), ("writes", written))
        for request, slot in pairs
        if slot >= slot_count
    ]
    written = [(request, slot) for request, slot in written if read_list[request] >= 0 or not padding]
    for slot, count in Counter(slot for _, slot in written).items():
        if count > 1:
            faults.append(
                f"slot {slot} is written {count} times, by requests {[r for r, s in written if s == slot]}"
            )
    writers = {slot: request for request, slot in written}
    faults += [
        f"slot {slot} is read by request {request} while request {writers[slot]} writes it"
        for request, slot in enumerate(read_list)
        if writers.get(slot, request) != request
    ]
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise ValueError(f"bad state indices: {'; '.join(faults[:8])}{more}")
