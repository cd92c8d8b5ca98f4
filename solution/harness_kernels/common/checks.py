"""Argument checks. They read only shapes and types, so they neither wait for the GPU nor break a graph."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from . import gpus

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)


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


def expect_contiguous(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """For a tensor that cannot be copied in passing: an output, or a whole cache."""
    expect(name, tensor, shape, dtypes, device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {list(tensor.stride())}; it must be contiguous")


def aligned(*tensors: Tensor) -> bool:
    return all(tensor.data_ptr() % 16 == 0 for tensor in tensors)


def check_runnable(device: torch.device) -> None:
    if device.type == "cuda":
        gpus.gpu_of(device)
    elif not triton.knobs.runtime.interpret:
        raise ValueError(
            f"the tensors are on {device}; use a GPU, or set TRITON_INTERPRET=1 before importing Triton"
        )
