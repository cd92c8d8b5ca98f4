"""What an exception from someone else's code means, and how to tell of it."""

import traceback
from pathlib import Path

import torch

from harness.files import home
from harness.files.text import encodable
from harness.languages.frames import from_compiled_code

_CUDA_ERROR_MEMORY_ALLOCATION = 2


def out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
    if type(error) is RuntimeError:  # the CPU's allocator has no type of its own, but gives its C++ frame
        return from_compiled_code(error) and str(error).startswith("[enforce fail at alloc_cpu.cpp:")
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def describe_error(error: BaseException) -> str:
    """The exception in a few lines, with the last place in the user's code that it passed through."""
    text = encodable("\n".join(str(error).strip().splitlines()[:12])[:1500])
    text = " ".join([text, *map(str, getattr(error, "__notes__", ()))])[:2000]
    ours = str(home.PACKAGE)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(ours) and "-packages/" not in frame.filename
    ]
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    if not frames:
        return summary
    frame = frames[-1]
    return f"{summary} ({Path(frame.filename).name}:{frame.lineno}" + (
        f": {frame.line})" if frame.line else ")"
    )
