// The scan's three products, for a warp's 16 rows of the state. With WGMMA they run in the background,
// in order, until `finish`; otherwise they use the warp-level instructions that Blackwell has too.
//
// A fragment's element 4j + 2h + n is row g + 8h, column 8j + 2c + n, in lane 4g + c.
#pragma once
#include "prefill_layout.cuh"

// Names a tile for wgmma: 128-byte swizzle, 1024 bytes to the next eight rows, HALF to the next 64 columns.
DEVICE u64 describe(u32 tile, u32 offset) {
  return u64(0x40000000 | 1024 >> 4) << 32 | ((tile >> 4) + (HALF >> 4 << 16) + (offset >> 4));
}

template <class T, int N> DEVICE void pin_all(T (&fragment)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(fragment[i]);
}

// Waits until at most PENDING products are under way; the one into `sum` must not be among them.
template <int PENDING, int N> DEVICE void finish(float (&sum)[N]) {
  if constexpr (WGMMA) {
    await_wgmma<PENDING>();
    pin_all(sum);
  }
}

// sum[16 x 32] = a tile^T, where each row of the tile is 32 bytes per four words of a.
template <class T, int N> DEVICE void project(float (&sum)[16], u32 (&a)[N], u32 tiles, u32 tile, u32 lane) {
  if constexpr (WGMMA) {
    pin_all(a);
    begin_wgmma();
  }
#pragma unroll
  for (int step = 0; step < N / 4; ++step) {
    const Quad part = {a[4 * step], a[4 * step + 1], a[4 * step + 2], a[4 * step + 3]};
    if constexpr (WGMMA) {
      wgmma_32<T>(sum, part, describe(tiles, tile + step / 4 * HALF + step % 4 * 32), step > 0);
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) sum[i] = step > 0 ? sum[i] : 0.0f;
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const Quad b = load_blocks(beyond(column_place(tiles, lane), 8 * j, 2 * step) + tile);
        mma<T>(sum + 4 * j, part, b.word[0], b.word[1]);
        mma<T>(sum + 4 * j + 4, part, b.word[2], b.word[3]);
      }
    }
  }
  if constexpr (WGMMA) commit_wgmma();
}

// state[16 x 128] += update[16 x 32] keys, as two products. Updates along similar keys nearly cancel, so
// what rounding takes from each is added in the second.
DEVICE void write_updates(float (&state)[64], const float (&update)[16], u32 tiles, u32 lane) {
  Quad terms[2][2];
  if constexpr (WGMMA) pin_all(state);
#pragma unroll
  for (int term = 0; term < 2; ++term) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Pair taken = term ? unpack<Element>(terms[0][i / 4].word[i % 4]) : Pair{0.0f, 0.0f};
      terms[term][i / 4].word[i % 4] = pack<Element>(update[2 * i] - taken.x, update[2 * i + 1] - taken.y);
    }
    if constexpr (WGMMA) {
      pin_all(terms[term][0].word);
      pin_all(terms[term][1].word);
      begin_wgmma();
      wgmma_128<Element>(state, terms[term][0], describe(tiles, KEYS));
      wgmma_128<Element>(state, terms[term][1], describe(tiles, KEYS + 16 * 128));
      commit_wgmma();
    }
  }
  if constexpr (!WGMMA) {
#pragma unroll
    for (int step = 0; step < 2; ++step)
#pragma unroll
      for (int j = 0; j < 16; j += 2) {
        const Quad b = load_blocks_transposed(beyond(piece_at(tiles, lane % 16, lane / 16), 16 * step, j) + KEYS);
#pragma unroll
        for (int term = 0; term < 2; ++term) {
          mma<Element>(state + 4 * j, terms[term][step], b.word[0], b.word[1]);
          mma<Element>(state + 4 * j + 4, terms[term][step], b.word[2], b.word[3]);
        }
      }
  }
}
