"""Triton's interpreter, patched so that a kernel gives on a CPU what it gives on a GPU."""

import functools
import importlib.util

from harness.languages.triton.interpreter.limits import NotInterpretable
from harness.schema.contest import INSTALL_CONTEST
from harness.schema.failure import Failure

__all__ = ["NotInterpretable", "patch"]


def patch() -> None:
    """Patch the interpreter in this process. Does nothing twice, without Triton or with the interpreter off.

    TRITON_INTERPRET=1 must be set before Triton is first imported.
    """
    if importlib.util.find_spec("triton") is None:
        return
    import triton

    if triton.knobs.runtime.interpret:
        _install()


@functools.cache
def _install() -> None:
    try:
        from harness.languages.triton.interpreter import (
            device,
            launch,
            memory,
            operations,
            reductions,
            syntax,
        )

        for part in (memory, operations, reductions, syntax, launch, device):
            part.install()
    except Exception as error:  # a half-patched interpreter gives wrong numbers, so it must run nothing
        _refuse_launches(error)


def _refuse_launches(cause: Exception) -> None:
    import triton

    def refuse(*_: object, **__: object) -> None:
        message = f"the harness cannot patch the interpreter of Triton {triton.__version__} ({cause!r})"
        raise Failure("missing-tool", f"{message}. {INSTALL_CONTEST}", "error")

    triton.KernelInterface.__getitem__ = refuse
