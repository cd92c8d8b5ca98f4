#include "starter.cuh"

constexpr int H = 64, D = 128, PAGE = 64, TOPK = 2048;

// In both kernels the grid is [sequences, columns of the page table], with a thread for each token of a page.

// score = the sum over heads of weight * relu(q . key * scale). A fast kernel uses the tensor cores.
// A page holds [PAGE, D] e4m3 values, then [PAGE] float32 scales.
__global__ void score(const e4m3* q, const char* cache, const float* weights, const int* seq_lens,
                      const int* block_table, float* scores) {
  const int64_t sequence = blockIdx.x, entry = sequence * gridDim.y + blockIdx.y;
  if (int(blockIdx.y * PAGE + threadIdx.x) >= seq_lens[sequence]) return;
  const char* page = cache + int64_t(block_table[entry]) * PAGE * (D + 4);
  const e4m3* key = reinterpret_cast<const e4m3*>(page) + threadIdx.x * D;
  const float scale = reinterpret_cast<const float*>(page + PAGE * D)[threadIdx.x];
  float total = 0;
  for (int64_t head = sequence * H; head < (sequence + 1) * H; ++head) {
    float product = 0;
    for (int d = 0; d < D; ++d) product += float(q[head * D + d]) * float(key[d]);
    total += weights[head] * fmaxf(product * scale, 0);
  }
  scores[entry * PAGE + threadIdx.x] = total;
}

// A token's place is the number of those that beat it. A fast kernel finds the k-th score by its digits.
__global__ void choose(const float* scores, const int* seq_lens, const int* block_table, int* chosen) {
  const int64_t sequence = blockIdx.x, entry = sequence * gridDim.y + blockIdx.y;
  const int token = blockIdx.y * PAGE + threadIdx.x, length = seq_lens[sequence];
  if (token >= length) return;
  scores += sequence * gridDim.y * PAGE;
  int place = 0;
  for (int other = 0; other < length; ++other)
    place += scores[other] > scores[token] || (scores[other] == scores[token] && other < token);
  if (place < TOPK) chosen[sequence * TOPK + place] = block_table[entry] * PAGE + threadIdx.x;
}

void run(TensorView q_index_fp8, TensorView k_index_cache_fp8, TensorView weights, TensorView seq_lens,
         TensorView block_table, TensorView topk_indices) {
  const cudaStream_t stream = stream_of(weights);
  check(cudaMemsetAsync(data<int>(topk_indices), 0xff, topk_indices.numel() * sizeof(int), stream));  // -1
  if (block_table.numel() == 0) return;
  const dim3 grid(block_table.size(0), block_table.size(1));
  Workspace<float> scores(block_table.numel() * PAGE, stream);
  score<<<grid, PAGE, 0, stream>>>(data<e4m3>(q_index_fp8), data<char>(k_index_cache_fp8), data<float>(weights),
                                   data<int>(seq_lens), data<int>(block_table), scores.data);
  choose<<<grid, PAGE, 0, stream>>>(scores.data, data<int>(seq_lens), data<int>(block_table),
                                    data<int>(topk_indices));
  check(cudaGetLastError());
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
