"""Tells what a machine without a GPU cannot run from what a candidate got wrong."""

import re
import traceback
from collections.abc import Iterator

_REMEDY = "Evaluate it on a machine with an NVIDIA GPU, here or through --ray."
_NEEDS_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|0 active drivers|CUDA driver|libcuda\.so"
    r"|not linked with support for cuda|'CUDA' backend|Cannot access accelerator|Cannot initialize CUDA"
    r"|Expected a cuda device|CUDA_HOME|cudaErrorNoDevice|cudaErrorInsufficientDriver|no CUDA-capable device"
    r"|No CUDA or HIP|target detector found an available"
    r"|instantiate dummy base class|pinned memory allocator|has no attribute '_cuda_"
    r"|not implemented for '(Half|BFloat16|Float8\w+)'|arguments from the 'CPU' backend",
    re.IGNORECASE,
)
_ASKS_FOR_GPU = re.compile(
    r"\b(must|should|needs?|requires?|required|expects?|expected|only|not)\b.*\b(cuda|gpu)\b"
    r"|\b(cuda|gpu)\b.*\b(required|needed|expected|only|not available|unavailable)\b",
    re.IGNORECASE,
)
_TESTS_DEVICE = re.compile(r"\bis_cuda\b|cuda\.is_available|device(\.type)? *[!=]= *['\"]cuda")


class NotInterpretable(NotImplementedError):
    """The kernel uses something that only a GPU has. The message names it."""


def limitation(error: BaseException) -> str | None:
    """Why a call on a CPU could not be judged, with the remedy; None if the candidate is at fault."""
    for link in _chain(error):
        if feature := _uninterpretable(link):
            return f"Triton's interpreter does not support {feature}. {_REMEDY}"
        if _needs_gpu(link):
            plain = re.sub(r"\x1b\[[\d;]*m", "", str(link))  # CuTe DSL colours its errors
            detail = plain.strip().partition("\n")[0].strip()[:200] or type(link).__name__
            return f"The solution needs a GPU ({detail}). {_REMEDY}"
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its declared causes. One that was merely being handled at the time is no cause."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _uninterpretable(error: BaseException) -> str | None:
    text = str(error)
    files = [frame.filename.replace("\\", "/") for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, NotInterpretable):
        return text
    if any("/triton/experimental/gluon/" in file for file in files):
        return "Gluon"
    if match := re.search(r"(\w+) (is )?not supported in interpreter", text):
        return match[1].replace("inline_asm", "inline assembly")
    if match := re.search(r"'Interpret\w+' object has no attribute '(?:create_)?(\w+)'", text):
        return f"`{match[1]}`"
    return None


def _needs_gpu(error: BaseException) -> bool:
    if _NEEDS_GPU.search(str(error)):
        return True
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or isinstance(error, NameError | SyntaxError):
        return False
    last = frames[-1]
    if "/torch/cuda/" in last.filename.replace("\\", "/"):
        return True
    line = last.line or ""
    if isinstance(error, AssertionError) and _TESTS_DEVICE.search(line):
        return True
    is_check = isinstance(error, AssertionError | ValueError | RuntimeError)
    return is_check and bool(_ASKS_FOR_GPU.search(str(error).partition("\n")[0]))
