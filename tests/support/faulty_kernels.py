"""Solutions of `toys.doubling` with one fault each, on the line that says so."""

_TRITON = """\
import torch, triton, triton.language as tl

@triton.jit
def double(x, y, extra, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n) * 2
    {}

def run(x):
    y, extra = torch.empty_like(x), torch.empty_like(x)
    double[(triton.cdiv(x.numel(), 256),)](x, y, extra, x.numel(), 256)
    return y
"""
CLEAN = _TRITON.format("tl.store(y + at, values, at < n)")
OVERRUN = _TRITON.format("tl.store(y + at, values)  # the fault")
UNINITIALISED = _TRITON.format("tl.store(y + at, values + tl.load(extra + at, at < n), at < n)  # the fault")

# Triton places its own barriers, so a race takes CUDA.
RACE_CU = """\
__global__ void reverse_twice(const float* x, float* y) {
  __shared__ float row[64];
  int at = blockIdx.x * 64;
  row[63 - threadIdx.x] = 2 * x[at + 63 - threadIdx.x];  // the fault
  y[at + threadIdx.x] = row[threadIdx.x];  // the other access
}
extern "C" void launch(const float* x, float* y, int rows) { reverse_twice<<<rows, 64>>>(x, y); }
"""
RACE = """\
import ctypes, os, subprocess, tempfile, torch

library = os.path.join(tempfile.mkdtemp(), "race.so")
source = os.path.join(os.path.dirname(__file__), "race.cu")
subprocess.run(["nvcc", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True)
launch = ctypes.CDLL(library).launch

def run(x):
    y = torch.empty_like(x)
    launch(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), len(x))
    return y
"""


def line_of(source, words="the fault"):
    return next(number for number, line in enumerate(source.splitlines(), 1) if words in line)
