// The blocks share the routing, in chunks of tokens that they draw by ticket, and list each expert's tokens.
#pragma once
#include "routing.cuh"
#include "tiles_layout.cuh"

// In call.counters. Each list's length has a cache line of its own, so that their atomics do not queue.
constexpr u32 CHUNKS_DRAWN = 0, CHUNKS_DONE = 1, BLOCKS_DONE = 2;
DEVICE u32* list_length(const Call& call, u32 expert) { return call.counters + 32 * (1 + expert); }

DEVICE void list_token(const Call& call, const Scratch& scratch, u32 token, const Choices& choices) {
  const u32 holders = __ballot_sync(ALL_LANES, choices.bits);
  if (lane() == 0) scratch.unserved[token] = !holders;
  if (!holders) return;
  const u32 opening = (holders & -holders) == 1u << lane() ? choices.bits & -choices.bits : 0;
  u32 places[RUN];
#pragma unroll
  for (u32 i = 0; i < RUN; ++i)
    if (choices.has(i)) places[i] = atomicAdd(list_length(call, choices.first_local + i), 1);
#pragma unroll
  for (u32 i = 0; i < RUN; ++i)
    if (choices.has(i))
      scratch.lists[u64(choices.first_local + i) * call.tokens + places[i]] = {
          token | (opening >> i & 1 ? OPENS : 0), choices.weights[i]};
}

// As given, a token's scales lie far apart, and gathering them would cost as much as gathering its values.
DEVICE void transpose_scales(const Call& call, const Scratch& scratch, u32 first, u32 count) {
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count * (X_SCALES / 4); i += THREADS) {
    const u32 token = first + i % count, block = i / count * 4;
    const float* scales = call.x_scale + token;
    Quad four;
#pragma unroll
    for (u32 j = 0; j < 4; ++j)
      four.word[j] = __float_as_uint(__ldg(scales + u64(min(block + j, HIDDEN_BLOCKS - 1)) * call.tokens));
    *reinterpret_cast<Quad*>(scratch.x_scale + u64(token) * X_SCALES + block) = four;
  }
}

DEVICE void list_chunk(const Call& call, const Scratch& scratch, const Run<Bias>& bias, u32 first, u32 end) {
  const auto logits_of = [&](u32 token) { return load_run(call.logits + u64(min(token, end - 1)) * EXPERTS); };
  Run<Logit> logits = logits_of(first + warp());
  transpose_scales(call, scratch, first, end - first);
  for (u32 token = first + warp(); token < end; token += THREADS / 32) {
    const Run<Logit> next = logits_of(token + THREADS / 32);
    list_token(call, scratch, token, route_token(call, logits, bias));
    logits = next;
  }
  if (first == 0)
    for (u32 i = threadIdx.x; i < sizeof(Progress) / 4 + scratch.most_tiles; i += THREADS)
      reinterpret_cast<u32*>(scratch.progress)[i] = 0;
}

// By the whole block. Returns when all lists are whole, with their lengths in shared.loads.
DEVICE void make_lists(Shared& shared, const Call& call, const Scratch& scratch) {
  const u32 size = divide_up(call.tokens, gridDim.x), chunks = divide_up(call.tokens, size);
  const Run<Bias> bias = load_run(call.bias);
  for (;;) {
    if (threadIdx.x == 0) shared.chunk = atomicAdd(call.counters + CHUNKS_DRAWN, 1);
    __syncthreads();
    const u32 chunk = shared.chunk;
    if (chunk >= chunks) break;
    list_chunk(call, scratch, bias, chunk * size, min(chunk * size + size, call.tokens));
    __syncthreads();
    if (threadIdx.x == 32) count_release(call.counters + CHUNKS_DONE);
  }
  if (warp() == 0) {
    await_count(call.counters + CHUNKS_DONE, chunks);
    u32 halves = 0;
    for (u32 expert = lane(); expert < LOCAL_EXPERTS; expert += 32)
      halves += divide_up(shared.loads[expert] = *list_length(call, expert), TILE_ROWS / 2);
    // Tiles of half the height take less time, if each finds a block of its own.
    const bool few = __reduce_add_sync(ALL_LANES, halves) <= min(gridDim.x / UP_COLUMNS, scratch.most_tiles);
    if (lane() == 0) shared.height_log2 = few ? 6 : 7;
  }
  __syncthreads();
}

// By one warp, after make_lists. The last block to come here has no one left to count for.
DEVICE void reset_counters(const Call& call) {
  if (uniform(draw(call.counters + BLOCKS_DONE)) < gridDim.x - 1) return;
  call.counters[lane()] = 0;
  for (u32 expert = lane(); expert < LOCAL_EXPERTS; expert += 32) *list_length(call, expert) = 0;
}
