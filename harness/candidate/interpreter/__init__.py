"""Triton's interpreter, patched so that a kernel gives on a CPU what it gives on a GPU."""

import functools
import importlib.util

from harness.candidate.interpreter.limits import limitation

__all__ = ["limitation", "patch"]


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
    from harness.candidate.interpreter import launch, operations, reductions, syntax

    for part in (operations, reductions, syntax, launch):
        part.install()
