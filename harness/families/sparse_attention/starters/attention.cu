#include "starter.cuh"

constexpr int H = 16, D = 512, P = 64, TOPK = 2048;

// A warp takes one head of one token, a key at a time. A fast kernel loads each key once for all heads, uses
// the tensor cores, and splits a token's keys among blocks. `ckv` is also the value.
//
//   x      = scale * (q_nope @ ckv.T + q_pe @ kpe.T)
//   output = exp2(x) @ ckv / sum(exp2(x))
//   lse    = log2(sum(exp2(x)))
__global__ void attend(const bf16* q_nope, const bf16* q_pe, const bf16* ckv, const bf16* kpe,
                       const int* indices, float scale, bf16* output, float* lse) {
  const int64_t token = blockIdx.x, slot = token * H + blockIdx.y;
  const int lane = threadIdx.x;
  float query[D / WARP], value[D / WARP], result[D / WARP] = {}, top = -INFINITY, total = 0;
  for (int i = 0; i < D / WARP; ++i) query[i] = float(q_nope[slot * D + i * WARP + lane]);

  for (int n = 0; n < TOPK; ++n) {
    const int64_t row = indices[token * TOPK + n];
    if (row < 0) continue;  // padding may stand anywhere
    float x = 0;
    for (int i = 0; i < D / WARP; ++i) {
      value[i] = float(ckv[row * D + i * WARP + lane]);
      x += query[i] * value[i];
    }
    for (int p = lane; p < P; p += WARP) x += float(q_pe[slot * P + p]) * float(kpe[row * P + p]);
    x = scale * warp_sum(x);
    const float new_top = fmaxf(top, x), kept = exp2f(top - new_top), weight = exp2f(x - new_top);
    for (int i = 0; i < D / WARP; ++i) result[i] = kept * result[i] + weight * value[i];
    total = kept * total + weight;
    top = new_top;
  }
  // A token with no keys gets zeros and -inf.
  for (int i = 0; i < D / WARP; ++i) output[slot * D + i * WARP + lane] = bf16(total ? result[i] / total : 0.f);
  if (lane == 0) lse[slot] = top + log2f(total);
}

void run(TensorView q_nope, TensorView q_pe, TensorView ckv_cache, TensorView kpe_cache,
         TensorView sparse_indices, double sm_scale, TensorView output, TensorView lse) {
  if (q_nope.size(0) == 0) return;
  attend<<<dim3(q_nope.size(0), H), WARP, 0, stream_of(q_nope)>>>(
      data<bf16>(q_nope), data<bf16>(q_pe), data<bf16>(ckv_cache), data<bf16>(kpe_cache),
      data<int>(sparse_indices), sm_scale / std::log(2.0), data<bf16>(output), data<float>(lse));
  check(cudaGetLastError());
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
