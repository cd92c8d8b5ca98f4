"""The candidate's process, until its libraries are loaded."""

import os
from contextlib import suppress

from harness.engine.process.child import Parent
from harness.engine.process.start_up import warming_up
from harness.schema import UNDER_TOOL


def main(socket: str, arena: str, device: str) -> None:
    with warming_up("cpu" if UNDER_TOOL in os.environ else device, judges=False) as threads:
        with suppress(ImportError):  # Triton exists only on Linux; a solution that needs it is told so
            from triton.runtime.cache import triton_key

            if device != "cpu":
                threads.submit(triton_key)  # hashing the compiler would add 0.5 s to the first launch
        from harness.engine.candidate import server
        from harness.languages.triton import interpreter, own_kernels

        with suppress(ImportError):
            import triton

            interpreter.patch()
            if device != "cpu":
                from harness.languages.triton import autotuning

                autotuning.watch()
                triton.compiler.compile = own_kernels.watching(triton.compiler.compile)
    server.serve(Parent(socket), int(arena), device)
