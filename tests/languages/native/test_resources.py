import shutil

import pytest

import toys
from harness.schema.solution import Solution

pytest.importorskip("tvm_ffi")
pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

KERNELS = """
template <int N>
__global__ void reverse(float* x) {
  __shared__ float tile[N];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[N - 1 - threadIdx.x];
}
template __global__ void reverse<64>(float*);

__global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
  float held[48];
#pragma unroll
  for (int i = 0; i < 48; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < 48; ++i) x[i] = held[47 - i];
}
#if __CUDA_ARCH__ == 800
#error needs Hopper
#endif
"""


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="the sample exports nothing to run")
def test_each_kernel_gets_a_row_and_a_target_that_does_not_compile_fails(worker):
    spec = {"language": "cuda", "target_hardware": ["cuda"], "entry_point": "main.cu::run"}
    sources = [{"path": "main.cu", "content": KERNELS}]
    solution = Solution(name="k", definition="toy", author="tests", spec=spec, sources=sources)
    job = toys.job(toys.doubling(), toys.workload(n=2), solution)
    (result,) = worker.run(job.model_copy(update={"compile_for": ["sm_100", "sm_80"]})).results
    crowded, reverse, older = result.compiled
    assert (crowded.kernel, crowded.registers, crowded.shared_bytes) == (
        "crowded",
        32,
        0,
    ) and crowded.spill_bytes
    assert (reverse.kernel, reverse.spill_bytes, reverse.shared_bytes) == ("reverse<64>", 0, 256)
    assert older.target == "sm_80" and "needs Hopper" in older.error
    assert result.verdict == "fail" and "does-not-compile" in toys.codes(result)
