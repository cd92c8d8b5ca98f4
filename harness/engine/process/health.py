"""The state of a process that runs someone else's code: its memory, its GPU, and what an exception means."""

import traceback
from pathlib import Path

import torch

from harness.files.text import encodable
from harness.languages.frames import from_compiled_code

_CUDA_ERROR_MEMORY_ALLOCATION = 2


def out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.AcceleratorError):
        return getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION
    if type(error) is RuntimeError:  # the CPU's allocator has no type of its own, but gives its C++ frame
        return from_compiled_code(error) and str(error).startswith("[enforce fail at alloc_cpu.cpp:")
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def device_works(device: str) -> bool:
    """An illegal address or a failed device-side assertion spoils the CUDA context for good."""
    try:
        if device != "cpu":
            torch.cuda.synchronize()
            torch.zeros(1, device=device).item()
    except RuntimeError:
        return False
    return True


def share_memory(device: str) -> None:
    """Give freed memory back to the other processes on this GPU, once it is worth allocating again."""
    if (
        device != "cpu"
        and torch.cuda.memory_reserved() > torch.cuda.get_device_properties(0).total_memory / 16
    ):
        torch.cuda.empty_cache()


def describe_error(error: BaseException) -> str:
    """The exception in a few lines, with the last place in the user's code that it passed through."""
    text = encodable("\n".join(str(error).strip().splitlines()[:12])[:1500])
    text = " ".join([text, *map(str, getattr(error, "__notes__", ()))])[:2000]
    ours = str(Path(__file__).parents[2])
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
