// The Gated DeltaNet recurrence, a token at a time. The state is [value, key], and its rows are independent.
//
//   S  *= exp(-exp(A_log) softplus(a + dt_bias))
//   S  += sigmoid(b) * outer(v - S @ k, k)
//   out = scale * S @ q
#pragma once

#include "starter.cuh"

constexpr int HK = 4, HV = 8, D = 128;
constexpr int ROWS = 4;  // of one head's state for each block, and a warp for each row

// The grid is [sequences, HV, D / ROWS]. Without `cu_seqlens`, each sequence has one token.
__global__ void recurrence(const bf16* q, const bf16* k, const bf16* v, const float* state, const float* A_log,
                           const bf16* a, const float* dt_bias, const bf16* b, const int64_t* cu_seqlens,
                           float scale, bf16* output, float* new_state) {
  const int64_t sequence = blockIdx.x;
  const int head = blockIdx.y, row = blockIdx.z * ROWS + threadIdx.y, lane = threadIdx.x;
  const int64_t start = cu_seqlens ? cu_seqlens[sequence] : sequence;
  const int64_t end = cu_seqlens ? cu_seqlens[sequence + 1] : sequence + 1;
  const int64_t cell = ((sequence * HV + head) * D + row) * D + lane;
  const float rate = expf(A_log[head]), bias = dt_bias[head];

  float S[D / WARP], key[D / WARP];
  for (int i = 0; i < D / WARP; ++i) S[i] = state ? state[cell + i * WARP] : 0;
  for (int64_t token = start; token < end; ++token) {
    const int64_t slot = token * HV + head, at_key = slot / (HV / HK) * D + lane;
    const float x = float(a[slot]) + bias;
    const float decay = expf(-rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))));
    float stored = 0, read = 0;
    for (int i = 0; i < D / WARP; ++i) {
      key[i] = float(k[at_key + i * WARP]);
      S[i] *= decay;
      stored += S[i] * key[i];
    }
    const float change = sigmoid(float(b[slot])) * (float(v[slot * D + row]) - warp_sum(stored));
    for (int i = 0; i < D / WARP; ++i) {
      S[i] += change * key[i];
      read += S[i] * float(q[at_key + i * WARP]);
    }
    read = warp_sum(read);
    if (lane == 0) output[slot * D + row] = bf16(scale * read);
  }
  // An empty sequence ends with zeros.
  for (int i = 0; i < D / WARP; ++i) new_state[cell + i * WARP] = end > start ? S[i] : 0;
}
