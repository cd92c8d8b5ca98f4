"""Runs the DSA kernels' own CUDA source on a CPU, through kernels/dsa_emulator.h."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from pathlib import Path

from harness_kernels.dsa import clusters

ENTRY = """
extern "C" const char* emulate(u32 blocks, const Arguments* args, u32 seed) {
  return run_grid(blocks, CLUSTER, THREADS, seed, [&] { %s(*args); });
}
"""


@functools.cache
def _compile(build):
    source, headers = build.sources()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {**headers, "kernel.cpp": source + ENTRY % build.function}.items():
            (folder / file).write_text(text, encoding="utf-8")
        command = [
            "g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing",
            "-fno-gnu-unique", "-Wno-psabi",
            "-U_FORTIFY_SOURCE",  # Its longjmp refuses to change stacks.
            *(["-mf16c"] if platform.machine() == "x86_64" else []),
            "-I.", "-include", Path(__file__).parent / "kernels/dsa_emulator.h",
            "kernel.cpp", "-o", "kernel.so",
        ]  # fmt: skip
        subprocess.run(command, cwd=folder, check=True)
        emulate = ctypes.CDLL(str(folder / "kernel.so")).emulate
    emulate.restype = ctypes.c_char_p
    return emulate


def install(monkeypatch):
    """From now on, the CPU passes for a Hopper GPU."""

    def launch(build, gpu, count, arguments):
        fault = _compile(build)(count * build.cluster, ctypes.byref(arguments), 0)
        assert fault is None, fault

    monkeypatch.setattr(clusters, "gpu_of", lambda device: clusters.Gpu(0, "sm_90a", 132))
    monkeypatch.setattr(clusters, "resident", lambda build, gpu: 2)
    monkeypatch.setattr(clusters, "launch", launch)
