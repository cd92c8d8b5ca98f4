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

// Advances `state` by one chunk, and writes the first `count` tokens' outputs for this warp's channels.
DEVICE void scan_chunk(float (&state)[64], Stage stage, u32 parity, Element* out, int count, u32 warp, u32 lane) {
  u32 narrow[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) narrow[i] = pack<Element>(state[2 * i], state[2 * i + 1]);
  await_barrier(stage.ready, parity);

  float recalled[16], answered[16];
  project<Element>(recalled, narrow, stage.tiles, KEYS, lane);
  const u32 own_values = beyond(column_place(stage.tiles + VALUES, lane), 0, 2 * warp);
  const Quad values[2] = {load_blocks_transposed(own_values), load_blocks_transposed(own_values + 16 * 128)};
  Quad factors[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) factors[j] = load_quad(stage.factors + 16 * (4 * j + lane % 4));
  project<Element>(answered, narrow, stage.tiles, QUERIES, lane);

  finish<1>(recalled);
  // Loaded this late so that the state decays while the next products run, not ahead of the last ones.
  const float kept = __uint_as_float(load_word(stage.factors + KEPT));
  u32 residual[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int j = i / 4, h = i / 2 % 2, n = i % 2;
    const Pair value = unpack<Element>(values[j / 2].word[j % 2 * 2 + h]);
    const float factor = __uint_as_float(factors[j].word[n]);
    residual[4 * j + 2 * n + h] = __float_as_uint((n ? value.y : value.x) - factor * recalled[i]);
  }
  float update[16], mixed[16];
  project<float>(update, residual, stage.tiles, TO_STATE, lane);
  project<float>(mixed, residual, stage.tiles, TO_OUTPUT, lane);
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i] *= kept;
  if constexpr (WGMMA) pin_all(state);

  finish<1>(update);
  write_updates(state, update, stage.tiles + KEYS, lane);

  finish<2>(mixed);
  if constexpr (WGMMA) pin_all(answered);
  // The outputs take the place of this warp's values, and leave from there in whole 32-byte sectors.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Quad words;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int i = 8 * half + 2 * w;
      const u32* factor = factors[i / 4].word + 2;
      words.word[w] = pack<Element>(__uint_as_float(factor[0]) * answered[i] + mixed[i],
                                    __uint_as_float(factor[1]) * answered[i + 1] + mixed[i + 1]);
    }
    store_blocks_transposed(own_values + half * 16 * 128, words);
  }
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = 16 * half + lane / 2;
    const Quad words = load_quad(piece_at(stage.tiles + VALUES, lane / 2, 2 * warp + lane % 2) + half * 16 * 128);
    if (token < count) *reinterpret_cast<Quad*>(out + token * OUT.outer + lane % 2 * 8) = words;
  }
  finish<0>(state);
  __syncwarp();
  if (lane == 0) arrive(stage.vacant);
}

DEVICE void scan_chunks(const Arguments& args, Share share, u32 warp, u32 lane) {
  // In a narrow share, the other warps only keep wgmma company.
  const bool owns_rows = 16 * warp < share.rows;
  const u32 first_row = share.first_row + 16 * warp;
  const u32 place = (first_row + lane / 4) * HEAD_SIZE + lane % 4 * 2;
  float state[64] = {};
  const i64 read = pool_row<READ_INDEXED>(args.read_slots, READ_STRIDE, share.sequence);
  const i64 write = pool_row<WRITE_INDEXED>(args.write_slots, WRITE_STRIDE, share.sequence);
  if (owns_rows && read >= 0 && read < args.source_count)
    load_state(state, args.source + read * SOURCE.outer + share.head * SOURCE.head + place);

  const Span span = span_of(args, share.sequence);
  Element* out = args.out + span.start * OUT.outer + share.head * OUT.head + first_row;
  for (u32 chunk = 0; int(chunk * CHUNK) < span.length; ++chunk, out += CHUNK * OUT.outer) {
    const int count = owns_rows ? span.length - int(chunk * CHUNK) : 0;
    scan_chunk(state, stage_at(chunk % STAGES), chunk / STAGES & 1, out, count, warp, lane);
  }

  if (ZERO_EMPTY && span.length == 0) {
#pragma unroll
    for (int i = 0; i < 64; ++i) state[i] = 0.0f;
  }
  if (owns_rows && write >= 0 && write < args.target_count)
    store_state(args.target + write * TARGET.outer + share.head * TARGET.head + place, state);
}
