"""Runs the CUDA prefill kernel's own source on a CPU, through kernels/prefill_emulator.h."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from pathlib import Path

from gdn_kernels import prefill_cuda

ENTRY = """
extern "C" bool emulate(u32 blocks, const Arguments* args, u32 seed) {
  return run_grid(blocks, THREADS, seed, [=] { gdn_prefill(*args); });
}
"""


@functools.cache
def _build(settings):
    source, headers = prefill_cuda.sources(settings)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {**headers, "kernel.cpp": source + ENTRY}.items():
            (folder / file).write_text(text, encoding="utf-8")
        command = [
            "g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique",
            "-U_FORTIFY_SOURCE",  # Its longjmp refuses to change stacks.
            *(["-mf16c"] if platform.machine() == "x86_64" else []),
            "-I.", "-include", Path(__file__).parent / "kernels/prefill_emulator.h",
            "kernel.cpp", "-o", "kernel.so",
        ]  # fmt: skip
        subprocess.run(command, cwd=folder, check=True)
        emulate = ctypes.CDLL(str(folder / "kernel.so")).emulate
    emulate.restype = ctypes.c_bool
    return emulate


def launch(job, wgmma=True, multiprocessors=4, seed=0):
    assert prefill_cuda.fits(job)
    blocks, arguments = prefill_cuda.plan(job, multiprocessors)
    assert _build(prefill_cuda.settings(job, wgmma))(blocks, ctypes.byref(arguments), seed), "deadlock"
