"""Triton's interpreter, patched so that a kernel gives on a CPU what it gives on a GPU."""

import functools
import importlib.util
import os
import sys

import torch

from harness.schema.contest import INSTALL_CONTEST
from harness.schema.failure import Failure, MissingTool


def patch() -> None:
    """Patch the interpreter in this process. Does nothing twice, without Triton or with the interpreter off.

    TRITON_INTERPRET=1 must be set before Triton is first imported.
    """
    if importlib.util.find_spec("triton") is None:
        return
    import triton

    if triton.knobs.runtime.interpret:
        _install()


def require() -> None:
    """In a user's own process, which no referee has started with the interpreter on."""
    if "triton" not in sys.modules and not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    import triton

    if not triton.knobs.runtime.interpret:
        raise MissingTool("On a CPU, Triton needs TRITON_INTERPRET=1, set before it is imported.")
    _install()


@functools.cache
def _install() -> None:
    try:
        from harness.languages.triton.interpreter import (
            launch,
            memory,
            mock_driver,
            operations,
            reductions,
            syntax,
        )

        for part in (memory, operations, reductions, syntax, launch, mock_driver):
            part.install()
    except Exception as error:  # a half-patched interpreter gives wrong numbers, so it must run nothing
        _refuse_launches(error)


def _refuse_launches(cause: Exception) -> None:
    import triton

    def refuse(*_: object, **__: object) -> None:
        message = f"the harness cannot patch the interpreter of Triton {triton.__version__} ({cause!r})"
        raise Failure("missing-tool", f"{message}. {INSTALL_CONTEST}", "error")

    triton.KernelInterface.__getitem__ = refuse
