// What the kernels and their binding share. The contest's builder calls `run` through tvm-ffi.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <cmath>
#include <cstdint>

using bf16 = __nv_bfloat16;
using e4m3 = __nv_fp8_e4m3;
using tvm::ffi::Optional;
using tvm::ffi::TensorView;

constexpr int WARP = 32;

// Tensors are contiguous.
template <typename T>
T* data(TensorView tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

// Launch on the caller's stream: the judge waits for no other.
inline cudaStream_t stream_of(TensorView tensor) {
  return static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, tensor.device().device_id));
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) TVM_FFI_THROW(RuntimeError) << cudaGetErrorString(status);
}

// Scratch memory that lasts until the work already in the stream is done.
template <typename T>
struct Workspace {
  T* data = nullptr;
  cudaStream_t stream;
  Workspace(int64_t count, cudaStream_t stream) : stream(stream) {
    check(cudaMallocAsync(&data, count * sizeof(T), stream));
  }
  Workspace(const Workspace&) = delete;
  ~Workspace() { cudaFreeAsync(data, stream); }
};

// Every lane gets the sum.
__device__ inline float warp_sum(float x) {
  for (int distance = WARP / 2; distance; distance /= 2) x += __shfl_xor_sync(0xffffffff, x, distance);
  return x;
}

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
