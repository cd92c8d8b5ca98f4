"""Argument checks. All but `check_slots` read only shapes and types, so they neither wait for the GPU nor
break a compiled graph."""

from collections import Counter
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
STATES = (torch.float32, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
HEAD_SIZES = (16, 32, 64, 128, 256)


def expect(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    written: bool = False,
) -> None:
    """Raise unless `tensor` fits. A string in `shape` names an axis of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it to {device}, with the other arguments")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    fits = tensor.ndim == len(shape)
    for size, wanted in zip(tensor.shape, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{', '.join(map(str, shape))}]")
    if written and 0 in tensor.stride() and tensor.numel():
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            if stride == 0 and size > 1:
                raise ValueError(f"{name} is written, so it cannot be an expanded view; clone it")


def check_heads(
    key_heads: int, value_heads: int, *head_sizes: int, supported: Sequence[int] = HEAD_SIZES
) -> None:
    if key_heads < 1 or value_heads < 1 or value_heads % key_heads:
        raise ValueError(f"the {value_heads} value heads must be a multiple of the {key_heads} key heads")
    for size in head_sizes:
        if size not in supported:
            raise ValueError(f"head size {size} is not supported; it must be one of {supported}")


def check_runnable(device: torch.device) -> None:
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError(
            f"the tensors are on {device}; use a GPU, or set TRITON_INTERPRET=1 before importing Triton"
        )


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
