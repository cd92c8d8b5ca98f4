#include "starter.cuh"

constexpr int EXPERTS = 256, GROUPS = 8, GROUP = EXPERTS / GROUPS, KEPT_GROUPS = 4, TOP_K = 8;
constexpr int BLOCK = 128;  // weights have a scale for each square of this size
constexpr int COLUMNS = 8;  // of the result for each block, and a warp for each column

struct Choice {
  int expert;  // among the local ones, or -1
  float weight;
};

// The index of the largest, which it strikes out.
__device__ int take_best(float* values, int count) {
  int best = 0;
  for (int i = 1; i < count; ++i) best = values[i] > values[best] ? i : best;
  values[best] = -INFINITY;
  return best;
}

// A thread for each token. Groups rank by their two best experts. The bias only sways the choice.
__global__ void route(const float* logits, const bf16* bias, int64_t tokens, int offset, int local,
                      float factor, Choice* choices) {
  const int64_t token = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (token >= tokens) return;
  logits += token * EXPERTS;
  choices += token * TOP_K;
  float ranks[EXPERTS], groups[GROUPS], total = 1e-20f;
  for (int group = 0; group < GROUPS; ++group) {
    float first = -INFINITY, second = -INFINITY;
    for (int e = group * GROUP; e < (group + 1) * GROUP; ++e) {
      ranks[e] = sigmoid(logits[e]) + float(bias[e]);
      second = fmaxf(second, fminf(first, ranks[e]));
      first = fmaxf(first, ranks[e]);
    }
    groups[group] = first + second;
  }
  int kept = 0;
  for (int i = 0; i < KEPT_GROUPS; ++i) kept |= 1 << take_best(groups, GROUPS);
  for (int e = 0; e < EXPERTS; ++e) ranks[e] = kept >> (e / GROUP) & 1 ? ranks[e] : -INFINITY;
  for (int i = 0; i < TOP_K; ++i) {
    const int e = take_best(ranks, EXPERTS);
    choices[i] = {e >= offset && e < offset + local ? e - offset : -1, sigmoid(logits[e])};
    total += choices[i].weight;
  }
  for (int i = 0; i < TOP_K; ++i) choices[i].weight *= factor / total;
}

// A warp's product of x with one row of w, which is [experts * n, k]. `x` is a function of the index.
template <typename X>
__device__ float row_dot(X x, const e4m3* w, const float* w_scale, int64_t row, int k) {
  float total = 0;
  for (int i = threadIdx.x; i < k; i += WARP)
    total += x(i) * float(w[row * k + i]) * w_scale[row / BLOCK * (k / BLOCK) + i / BLOCK];
  return warp_sum(total);
}

// h = up * silu(gate), for each token and choice. The gate is the second half of w's rows.
// Every token reads its experts' weights anew. A fast kernel sorts tokens by expert, and uses the tensor cores.
__global__ void expand(const e4m3* x, const float* x_scale, const e4m3* w, const float* w_scale,
                       const Choice* choices, int hidden, int inner, float* h) {
  const int64_t tokens = gridDim.x, token = blockIdx.x;
  const int column = blockIdx.y * COLUMNS + threadIdx.y;
  const auto input = [=](int i) { return float(x[token * hidden + i]) * x_scale[i / BLOCK * tokens + token]; };
  for (int64_t pair = token * TOP_K; pair < (token + 1) * TOP_K; ++pair) {
    if (choices[pair].expert < 0) continue;
    const int64_t row = int64_t(choices[pair].expert) * 2 * inner + column;
    const float up = row_dot(input, w, w_scale, row, hidden);
    const float gate = row_dot(input, w, w_scale, row + inner, hidden);
    if (threadIdx.x == 0) h[pair * inner + column] = up * gate * sigmoid(gate);
  }
}

// output = the sum over a token's local experts of weight * w @ h, and zeros if it has none.
__global__ void contract(const float* h, const e4m3* w, const float* w_scale, const Choice* choices, int hidden,
                         int inner, bf16* output) {
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * COLUMNS + threadIdx.y;
  float total = 0;
  for (int64_t pair = token * TOP_K; pair < (token + 1) * TOP_K; ++pair) {
    if (choices[pair].expert < 0) continue;
    const int64_t row = int64_t(choices[pair].expert) * hidden + column;
    total += choices[pair].weight * row_dot([=](int i) { return h[pair * inner + i]; }, w, w_scale, row, inner);
  }
  if (threadIdx.x == 0) output[token * hidden + column] = bf16(total);
}

void run(TensorView routing_logits, TensorView routing_bias, TensorView hidden_states,
         TensorView hidden_states_scale, TensorView gemm1_weights, TensorView gemm1_weights_scale,
         TensorView gemm2_weights, TensorView gemm2_weights_scale, int64_t local_expert_offset,
         double routed_scaling_factor, TensorView output) {
  const int64_t tokens = output.size(0), hidden = output.size(1), inner = gemm2_weights.size(2);
  if (tokens == 0) return;
  const cudaStream_t stream = stream_of(output);
  Workspace<Choice> choices(tokens * TOP_K, stream);
  Workspace<float> h(tokens * TOP_K * inner, stream);
  route<<<(tokens + WARP - 1) / WARP, WARP, 0, stream>>>(
      data<float>(routing_logits), data<bf16>(routing_bias), tokens, local_expert_offset, gemm1_weights.size(0),
      routed_scaling_factor, choices.data);
  expand<<<dim3(tokens, inner / COLUMNS), dim3(WARP, COLUMNS), 0, stream>>>(
      data<e4m3>(hidden_states), data<float>(hidden_states_scale), data<e4m3>(gemm1_weights),
      data<float>(gemm1_weights_scale), choices.data, hidden, inner, h.data);
  contract<<<dim3(tokens, hidden / COLUMNS), dim3(WARP, COLUMNS), 0, stream>>>(
      h.data, data<e4m3>(gemm2_weights), data<float>(gemm2_weights_scale), choices.data, hidden, inner,
      data<bf16>(output));
  check(cudaGetLastError());
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
