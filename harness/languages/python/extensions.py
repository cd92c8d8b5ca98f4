"""Python solutions that compile or load native code themselves, as with `load_inline` or ctypes."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from harness.languages import frames
from harness.languages.native import toolchain
from harness.schema.failure import MissingTool

_BUILDERS = ("torch.utils.cpp_extension", "tvm_ffi.cpp")
_LOOK_FOR_TOOLKIT = ("_join_cuda_home", "_find_cuda_home")


def build_in(parent: Path) -> None:
    """Give its builds a folder that no other solution or toolchain has, free of a killed build's locks.

    Torch keys a build on its name alone, and waits for ever on a lock file whose maker has died.
    """
    toolchain.reach_own_tools()
    folder = parent / f"extensions-{toolchain.fingerprint()}"
    with suppress(OSError):  # torch then builds in its usual place
        folder.mkdir(exist_ok=True)
        users = os.open(folder, os.O_RDONLY)  # locked for as long as this process lives
        with suppress(BlockingIOError):
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for lock in folder.glob("*/lock"):
                lock.unlink()
        fcntl.flock(users, fcntl.LOCK_SH)
        os.environ["TORCH_EXTENSIONS_DIR"] = os.environ["TVM_FFI_CACHE_DIR"] = str(folder)


def missing_tool(error: BaseException) -> str | None:
    """What this machine lacks, if that is why the solution's own build or library load raised `error`."""
    passed, modules = frames.passed(error), frames.modules(error)
    if isinstance(error, OSError) and modules[-1:] == ["ctypes"]:
        name = passed[-1].f_locals.get("name")
        if isinstance(name, str) and os.sep not in name:  # a path is the solution's own to get right
            return f"The solution loads {name}, which fails ({error}). Install it, or set LD_LIBRARY_PATH."
    if not any(module.startswith(_BUILDERS) for module in modules):
        return None
    try:
        toolchain.cxx()
        if passed[-1].f_code.co_name in _LOOK_FOR_TOOLKIT:
            toolchain.cuda_home()
    except MissingTool as missing:
        return str(missing)
    fault = toolchain.machine_fault(str(error))
    return str(fault) if fault else None
