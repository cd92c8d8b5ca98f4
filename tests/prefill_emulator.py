"""Runs the CUDA prefill kernels' own source on a CPU, through kernels/prefill_emulator.h."""

import ctypes
import functools
import math
import platform
import shutil
import struct
import subprocess
import tempfile
from itertools import product
from pathlib import Path

from harness_kernels.gdn import prefill_cuda

ENTRY = """
inline void call(void kernel(Arguments), Arguments args, const Maps&) { kernel(args); }
inline void call(void kernel(Arguments, Maps), Arguments args, const Maps& maps) { kernel(args, maps); }
extern "C" bool emulate(u32 blocks, u32 page, const Arguments* args, const void* bytes, u32 seed) {
  Maps maps;
  memcpy(&maps, bytes, sizeof maps);
  blockIdx.y = page;
  return run_grid(blocks, THREADS, seed, [&] { call(gdn_prefill, *args, maps); });
}
"""


COMPILER = [
    "g++", "-std=c++17", "-fPIC", "-fno-semantic-interposition", "-fno-strict-aliasing",
    "-fno-gnu-unique", "-Wno-psabi",
    "-U_FORTIFY_SOURCE",  # Its longjmp refuses to change stacks.
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
    f"-I{Path(prefill_cuda.__file__).parent}",
]  # fmt: skip


@functools.cache
def _workshop():
    """A folder with the emulator precompiled, since reading it takes as long as building a kernel."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(Path(__file__).parent / "kernels/prefill_emulator.h", folder.name)
    for options in (["c++-header", "-Og"], ["c++", "-O2", "-DEMULATOR_CORE", "-c", "-o", "core.o"]):
        subprocess.run([*COMPILER, "-x", *options, header], cwd=folder.name, check=True)
    return folder


@functools.cache
def _build(settings):
    source, headers = prefill_cuda.sources(settings)
    folder = Path(tempfile.mkdtemp(dir=_workshop().name))
    (folder / "prefill_settings.h").write_text(headers["prefill_settings.h"], encoding="utf-8")
    (folder / "kernel.cpp").write_text(source + ENTRY, encoding="utf-8")
    options = ["-Og", "-shared", "-Wl,-Bsymbolic", "-I.", "-include", "../prefill_emulator.h"]
    subprocess.run(
        [*COMPILER, *options, "../core.o", "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True
    )
    emulate = ctypes.CDLL(str(folder / "kernel.so")).emulate
    emulate.restype = ctypes.c_bool
    return emulate


def launch(job, grid, wgmma=True, seed=0):
    assert prefill_cuda.fits(job)
    maps = b"".join(
        struct.pack("16Q", boxes.address, *boxes.sizes, 2, *boxes.byte_strides, *boxes.box, 0, 0, 0)
        for boxes in prefill_cuda.boxes(job)
    )
    emulate = _build(prefill_cuda.settings(job, wgmma, grid.build))
    phases, scratch = prefill_cuda.launches(job, grid)
    if scratch is not None:
        scratch.fill_(math.nan)
    blocks, pages = grid.blocks
    for arguments, page in product(phases, range(pages)):
        assert emulate(blocks, page, ctypes.byref(arguments), maps, seed), "deadlock"
