// A scanning warp: keeps 16 rows of the state in registers, in fp32, and takes them through every chunk.
// Everything here is transposed, value channels by tokens, so that each product's sum feeds the next.
#pragma once
#include "prefill_products.cuh"

template <bool INDEXED, class Slot> DEVICE i64 pool_row(const Slot* slots, i64 stride, u32 sequence) {
  if constexpr (INDEXED) return slots[sequence * stride];
  else return sequence;
}

// Where in a head's state elements 2i and 2i + 1 of lane 0's fragment lie.
DEVICE int state_offset(int i) { return i % 2 * 8 * HEAD_SIZE + i / 2 * 8; }

template <class T> DEVICE void load_state(float (&state)[64], const T* source) {
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    Pair pair;
    if constexpr (same<T, float>) pair = *reinterpret_cast<const Pair*>(source + state_offset(i));
    else pair = unpack<T>(*reinterpret_cast<const u32*>(source + state_offset(i)));
    state[2 * i] = pair.x;
    state[2 * i + 1] = pair.y;
  }
}

template <class T> DEVICE void store_state(T* target, const float (&state)[64]) {
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const float x = state[2 * i], y = state[2 * i + 1];
    if constexpr (same<T, float>) *reinterpret_cast<Pair*>(target + state_offset(i)) = {x, y};
    else *reinterpret_cast<u32*>(target + state_offset(i)) = pack<T>(x, y);
  }
}

// A factor for each of the lane's eight tokens.
struct Factors {
  Quad words[2];
  DEVICE Factors(u32 address, u32 lane)
      : words{load_quad(address + lane % 4 * 32), load_quad(address + lane % 4 * 32 + 16)} {}
  DEVICE float of(int element) const {
    return __uint_as_float(words[element / 8].word[element / 4 % 2 * 2 + element % 2]);
  }
};

// Advances `state` by one chunk, up to its last two products, which are still running on return.
// With OUTPUTS, this warp's values in the stage are replaced by its outputs.
template <bool OUTPUTS> DEVICE void scan_chunk(float (&state)[64], Stage stage, u32 warp, u32 lane) {
  u32 narrow[32], residual[16];
  float values[16], recalled[16], answered[16], update[16], mixed[16];
#pragma unroll
  for (int i = 0; i < 32; ++i) narrow[i] = pack<Element>(state[2 * i], state[2 * i + 1]);
  project<Element>(recalled, narrow, stage.tiles, KEYS, lane);
  const u32 tile = WHOLE_HEAD ? warp / 4 : 0;
  const u32 own_values = beyond(column_place(stage.tiles + VALUES + tile * TILE, lane), 0, 2 * (warp - 4 * tile));
  const Quad packed[2] = {load_blocks_transposed(own_values), load_blocks_transposed(own_values + 16 * 128)};
  const Factors key_factors(stage.factors + KEY_FACTORS, lane);
  const float kept = __uint_as_float(load_word(stage.factors + KEPT));
  if constexpr (OUTPUTS) project<Element>(answered, narrow, stage.tiles, QUERIES, lane);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Pair pair = unpack<Element>(packed[i / 4].word[i % 4]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
  if constexpr (WGMMA) pin_all(values);

  // Eight scanning warps have too few registers to keep `narrow` under way while they go on.
  finish<OUTPUTS && !WHOLE_HEAD>(recalled);
#pragma unroll
  for (int i = 0; i < 16; ++i)
    residual[i / 4 * 4 + i % 2 * 2 + i / 2 % 2] = __float_as_uint(values[i] - key_factors.of(i) * recalled[i]);
  project<float>(update, residual, stage.tiles, TO_STATE, lane);
  if constexpr (OUTPUTS) project<float>(mixed, residual, stage.tiles, TO_OUTPUT, lane);
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i] *= kept;
  if constexpr (WGMMA) pin_all(state);

  finish<OUTPUTS>(update);
  write_updates(state, update, stage.tiles, lane);
  if constexpr (!OUTPUTS) return;

  const Factors query_factors(stage.factors + QUERY_FACTORS, lane);
  finish<2>(mixed);
  if constexpr (WGMMA) pin_all(answered);
  auto output = [&](int i) { return query_factors.of(i) * answered[i] + mixed[i]; };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Quad words;
#pragma unroll
    for (int i = 0; i < 4; ++i) words.word[i] = pack<Element>(output(8 * half + 2 * i), output(8 * half + 2 * i + 1));
    store_blocks_transposed(own_values + half * 16 * 128, words);
  }
}

template <bool OUTPUTS> DEVICE void scan_range(float (&state)[64], u32 first, u32 end, u32 warp, u32 lane) {
  if (first >= end) return;
  await_barrier(stage_at(first % STAGES).ready, first / STAGES & 1);
  for (u32 next = first + 1; next <= end; ++next) {
    const Stage stage = stage_at((next - 1) % STAGES);
    scan_chunk<OUTPUTS>(state, stage, warp, lane);
    if (next < end) await_barrier(stage_at(next % STAGES).ready, next / STAGES & 1);
    finish<0>(state);
    arrive(stage.scanned);
  }
}

DEVICE void scan_chunks(const Arguments& args, Share share, u32 warp, u32 lane) {
  // In a narrow share, the other warps only keep wgmma company.
  const bool owns_rows = 16 * warp < share.rows;
  const u32 place = (share.first_row + 16 * warp + lane / 4) * HEAD_SIZE + lane % 4 * 2;
  float state[64] = {};
  const i64 read = pool_row<READ_INDEXED>(args.read_slots, READ_STRIDE, share.sequence);
  const i64 write = pool_row<WRITE_INDEXED>(args.write_slots, WRITE_STRIDE, share.sequence);
  if (owns_rows && read >= 0 && read < args.source_count)
    load_state(state, args.source + read * SOURCE.outer + share.head * SOURCE.head + place);
  Target* target = args.target + write * TARGET.outer + share.head * TARGET.head + place;

  __syncwarp();  // Keeps those loads ahead of the wait for cu_seqlens.
  const Leg leg(args, Offsets(args, share.sequence).span(args.tokens));
  const bool writes = leg.is_last && owns_rows && write >= 0 && write < args.target_count;
  const u32 chunks = u32(leg.tokens.length + CHUNK - 1) / CHUNK;
  scan_range<false>(state, 0, leg.silent_chunks, warp, lane);
  scan_range<true>(state, leg.silent_chunks, chunks, warp, lane);
  if (ZERO_EMPTY && chunks == 0) {
    if (writes) store_state(target, {});
    return;
  }
  if (writes) store_state(target, state);
}
