"""Runs the CUDA kernels' own source on a CPU. base.h is the machine; each family adds its instructions."""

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

from harness_kernels.common import nvrtc
from harness_kernels.dsa import clusters
from harness_kernels.gdn import prefill_cuda

HERE = Path(__file__).parent
COMPILER = [
    "g++", "-std=c++17", "-fPIC", "-fno-semantic-interposition", "-fno-strict-aliasing",
    "-fno-gnu-unique", "-Wno-psabi",
    "-U_FORTIFY_SOURCE",  # Its longjmp refuses to change stacks.
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
    f"-I{Path(nvrtc.__file__).parents[1]}",
]  # fmt: skip
ENTRY = """
extern "C" const char* emulate(u32 blocks, u32 page, const Arguments* args, const void* maps, u32 seed) {
  blockIdx.y = page;
  return run_grid(blocks, %d, THREADS, seed, [&] { %s; });
}
"""


@functools.cache
def _workshop():
    """A folder with the machine precompiled, since reading it takes as long as building a kernel."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(HERE / "base.h", folder.name)
    for options in (["c++-header", "-Og"], ["c++", "-O2", "-DEMULATOR_CORE", "-c", "-o", "core.o"]):
        subprocess.run([*COMPILER, "-x", *options, header], cwd=folder.name, check=True)
    return folder


def _build(family, source, headers):
    folder = Path(tempfile.mkdtemp(dir=_workshop().name))
    for name, text in {**headers, "base_types.cuh": "", "kernel.cpp": source}.items():  # base.h has the types
        (folder / name).write_text(text, encoding="utf-8")
    options = ["-Og", "-shared", "-Wl,-Bsymbolic", "-I.", "-include", "../base.h", "-include", HERE / family]
    subprocess.run(
        [*COMPILER, *options, "../core.o", "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True
    )
    emulate = ctypes.CDLL(str(folder / "kernel.so")).emulate
    emulate.restype = ctypes.c_char_p
    return emulate


@functools.cache
def _prefill(settings):
    source, headers = prefill_cuda.sources(settings)
    return _build("prefill.h", source + ENTRY % (1, "call(gdn_prefill, *args, maps)"), headers)


@functools.cache
def _dsa(build):
    source, headers = build.sources()
    return _build("dsa.h", source + ENTRY % (build.cluster, f"{build.function}(*args)"), headers)


def launch_prefill(job, grid, wgmma=True, seed=0):
    assert prefill_cuda.fits(job)
    maps = b"".join(
        struct.pack("16Q", boxes.address, *boxes.sizes, 2, *boxes.byte_strides, *boxes.box, 0, 0, 0)
        for boxes in prefill_cuda.boxes(job)
    )
    emulate = _prefill(prefill_cuda.settings(job, wgmma, grid.build))
    phases, scratch = prefill_cuda.launches(job, grid)
    if scratch is not None:
        scratch.fill_(math.nan)
    blocks, pages = grid.blocks
    for arguments, page in product(phases, range(pages)):
        fault = emulate(blocks, page, ctypes.byref(arguments), maps, seed)
        assert fault is None, fault


def install_for_dsa(monkeypatch):
    """From now on, the CPU passes for a Hopper GPU."""

    def launch(build, gpu, count, arguments):
        fault = _dsa(build)(count * build.cluster, 0, ctypes.byref(arguments), None, 0)
        assert fault is None, fault

    monkeypatch.setattr(clusters, "gpu_of", lambda device: clusters.Gpu(0, "sm_90a", 132))
    monkeypatch.setattr(clusters, "resident", lambda build, gpu: 2)
    monkeypatch.setattr(clusters, "launch", launch)
