"""Runs the CUDA prefill kernel's own source on a CPU, through kernels/prefill_emulator.h."""

import ctypes
import functools
import platform
import struct
import subprocess
import tempfile
from pathlib import Path

from harness_kernels.gdn import prefill_cuda

ENTRY = """
extern "C" bool emulate(u32 blocks, u32 layer, const Arguments* args, const void* bytes, u32 seed) {
  Maps maps;
  memcpy(&maps, bytes, sizeof maps);
  blockIdx.y = layer;
  return run_grid(blocks, THREADS, seed, [&] { gdn_prefill(*args, maps); });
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
            "g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing",
            "-fno-gnu-unique", "-Wno-psabi",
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
    (blocks, layers), arguments = prefill_cuda.plan(job, multiprocessors)
    maps = b"".join(
        struct.pack("16Q", boxes.address, *boxes.sizes, 2, *boxes.byte_strides, *boxes.box, 0, 0, 0)
        for boxes in prefill_cuda.boxes(job)
    )
    emulate = _build(prefill_cuda.settings(job, wgmma, whole_head=arguments.split == 0))
    for layer in reversed(range(layers)):
        assert emulate(blocks, layer, ctypes.byref(arguments), maps, seed), "deadlock"
