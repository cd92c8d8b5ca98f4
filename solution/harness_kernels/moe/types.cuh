// The sizes of a build, and what every kernel is given.
#pragma once
#include "../common/base_types.cuh"
// Written by cuda_path.py: the types Logit and Bias, THREADS, SHARED_BYTES, the fields of job.Sizes in capitals,
// and each kernel's own constants.
#include "settings.h"

constexpr u32 BLOCK = 128;  // values that share a scale
constexpr u32 HIDDEN_BLOCKS = HIDDEN / BLOCK, INNER_BLOCKS = INTERMEDIATE / BLOCK;

// As in cuda_path.py. A pair is a token and a local expert that it chose.
struct Call {
  const Logit* logits;    // [tokens, EXPERTS]
  const Bias* bias;       // [EXPERTS]
  const u8* x;            // [tokens, HIDDEN]
  const float* x_scale;   // [HIDDEN_BLOCKS, tokens]
  const float* w1_scale;  // [LOCAL_EXPERTS, 2 INNER_BLOCKS, HIDDEN_BLOCKS]
  const float* w2_scale;  // [LOCAL_EXPERTS, HIDDEN_BLOCKS, INNER_BLOCKS]
  bf16* output;           // [tokens, HIDDEN]
  u32* counters;          // the stream's own: zeros before each kernel, and after it
  u32 tokens;
  i32 first_expert;
  float factor;
};

// Each expert's rows follow the last one's. The axes are a block's 128 values, rows, and blocks along a row.
struct Weights { TensorMap w1, w2; };

DEVICE u32 lane() { return threadIdx.x % 32; }
// For a value that all lanes share: tells the compiler so.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE u32 warp() { return uniform(threadIdx.x / 32); }
