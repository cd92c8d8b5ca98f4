// All of a chunk that does not depend on the state.
// The symbols are those of triton_path.py. Matrices of a chunk are 4x4 blocks of 8x8, lower triangular.
#pragma once
#include "gates.cuh"

DEVICE float inverse_norm(u32 tile, u32 row) {
  if constexpr (!NORMALISE) return 1.0f;
  float even = 0, odd = 0;
#pragma unroll
  for (int piece = 0; piece < HEAD_SIZE / 8; ++piece) {
    Quad words = load_quad(beyond(piece_at(tile, row, 0), 0, piece));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pair pair = unpack<Element>(words.word[i]);
      even += pair.x * pair.x;
      odd += pair.y * pair.y;
    }
  }
  return rsqrtf(even + odd + 1e-6f);
}

using Blocks = u32[4][4];  // f16

// Two independent 8x8 products in one instruction: sum0 += a0 b0^T and sum1 += a1 b1^T.
DEVICE void multiply_two(u32& sum0, u32& sum1, u32 a0, u32 a1, u32 b0, u32 b1) {
  mma_f16(sum0, sum1, {a0, 0, 0, a1}, b0, b1);
}

// x = (I - e)^-1 for strictly lower e, and in xt the transpose of each block of x; both start as zero.
// Inverted diagonal blocks double in size by x += x e' x, where e' is the part of e that joins them.
// Carrying xt along lets every product take its operands as the last one left them.
DEVICE void invert(Blocks& x, Blocks& xt, const Blocks& e, u32 lane) {
  const u32 apart = (lane / 8) ^ (lane % 4);  // (row ^ column) / 2
  const u32 identity = apart != 0 ? 0 : lane / 4 % 2 ? 0x3c000000 : 0x3c00;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const int j = i + 1;
    x[i][i] = identity | (apart == 0 ? e[i][i] : 0);
    x[j][j] = identity | (apart == 0 ? e[j][j] : 0);
    multiply_two(xt[i][i], xt[j][j], identity, identity, x[i][i], x[j][j]);
#pragma unroll
    for (int level = 0; level < 2; ++level) {
      const bool joins = apart >> level == 1;
      u32 zi = 0, zj = 0;  // (e' x)^T
      multiply_two(zi, zj, xt[i][i], xt[j][j], joins ? e[i][i] : 0, joins ? e[j][j] : 0);
      multiply_two(xt[i][i], xt[j][j], zi, zj, x[i][i], x[j][j]);
      multiply_two(x[i][i], x[j][j], x[i][i], x[j][j], zi, zj);
    }
  }
  u32 z1 = 0, z3 = 0;
  multiply_two(z1, z3, xt[0][0], xt[2][2], e[1][0], e[3][2]);
  multiply_two(xt[1][0], xt[3][2], z1, z3, x[1][1], x[3][3]);
  multiply_two(x[1][0], x[3][2], x[1][1], x[3][3], z1, z3);

  u32 z[2][2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i)
    mma_f16(z[0][i], z[1][i], {xt[0][0], 0, xt[1][0], xt[1][1]}, e[2 + i][0], e[2 + i][1]);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    mma_f16(xt[2 + i][0], xt[2 + i][1], {z[0][0], z[1][0], z[0][1], z[1][1]}, x[2 + i][2], x[2 + i][3]);
    mma_f16(x[2][i], x[3][i], {x[2][2], x[3][2], 0, x[3][3]}, z[i][0], z[i][1]);
  }
}

// A number per token, as the rows and as the columns of a fragment see it.
struct Spread {
  float row[4], column[4][2];
  DEVICE Spread(float own, u32 lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      row[i] = __shfl_sync(ALL_LANES, own, 8 * i + lane / 4);
      column[i][0] = __shfl_sync(ALL_LANES, own, 8 * i + lane % 4 * 2);
      column[i][1] = __shfl_sync(ALL_LANES, own, 8 * i + lane % 4 * 2 + 1);
    }
  }
};

DEVICE void store_factors(Stage stage, float running, float key_scale, float query_scale, u32 lane) {
  const float kept = fast_exp2(running);
  const u32 factor = stage.factors + 4 * (lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2);
  store_word(factor + KEY_FACTORS, __float_as_uint(kept * key_scale));
  store_word(factor + QUERY_FACTORS, __float_as_uint(kept * query_scale));
  if (lane == 31) store_word(stage.factors + KEPT, __float_as_uint(kept));
}

// Stores value(row block, column block, column % 2), and zero above the diagonal.
template <class Value> DEVICE void store_mixer(u32 tile, u32 lane, Value value) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      if (!WGMMA && j > i) continue;  // `mix` reads none of these
      Quad words;
#pragma unroll
      for (int n = 0; n < 4; ++n)
        words.word[n] = j + n / 2 <= i ? __float_as_uint(value(i, j + n / 2, n % 2)) : 0;
      store_blocks(tile + beyond(piece_at(0, lane % 8, lane / 8), 8 * i, 2 * j), words);
    }
}

// sum[16 x 8] += the scores' column block of two row blocks, times a block of the inverse.
DEVICE void solve(float* sum, const float (&top)[2], const float (&bottom)[2], u32 transposed) {
  const Pair b = unpack<f16>(transposed);
  const Quad a = {__float_as_uint(top[0]), __float_as_uint(bottom[0]), __float_as_uint(top[1]),
                  __float_as_uint(bottom[1])};
  mma<float>(sum, a, __float_as_uint(b.x), __float_as_uint(b.y));
}

// What a warp prepares: the mixer for the state, the one for the outputs, or both.
enum class Part { state, outputs, both };

// The lower blocks of K K^T, of Q K^T or of both. A product has two blocks of rows: for both, eight tokens'
// keys and their queries, and otherwise sixteen tokens.
template <Part PART> struct Gram {
  static constexpr bool BOTH = PART == Part::both;
  // Without wgmma the scan keeps shared memory busy, so moves between registers are cheaper than loads.
  static constexpr bool KEYS_FROM_ROWS = !WGMMA && PART != Part::outputs;
  float sums[4][4][4] = {};
  DEVICE Gram(u32 tiles, u32 lane) {
    const u32 top = piece_at(tiles + (PART == Part::outputs ? QUERIES : KEYS), lane % 8, lane / 16);
    const u32 place = lane / 8 % 2 == 0 ? top : BOTH ? top + QUERIES : top - 8 * 128;
#pragma unroll
    for (int step = 0; step < HEAD_SIZE / 16; ++step) {
      Quad keys[2], rows[4];
      if constexpr (!KEYS_FROM_ROWS)
#pragma unroll
        for (int i = 0; i < 2; ++i) keys[i] = load_blocks(beyond(column_place(tiles + KEYS, lane), 16 * i, 2 * step));
      auto key = [&](int j, int half) {
        if constexpr (!KEYS_FROM_ROWS) return keys[j / 2].word[j % 2 * 2 + half];
        else return BOTH || j % 2 ? rows[j].word[2 * half] : rows[j + 1].word[2 * half + 1];
      };
#pragma unroll
      for (int i = BOTH ? 0 : 1; i < 4; i += BOTH ? 1 : 2) {
        rows[i] = load_blocks(beyond(place, 8 * i, 2 * step));
#pragma unroll
        for (int j = 0; j <= i; ++j) mma<Element>(sums[i][j], rows[i], key(j, 0), key(j, 1));
      }
    }
  }
  DEVICE float key(int i, int j, int n) const { return BOTH || i % 2 ? sums[i][j][n] : sums[i + 1][j][2 + n]; }
  DEVICE float query(int i, int j, int n) const { return BOTH ? sums[i][j][2 + n] : key(i, j, n); }
};

// The gates are asked for when they are first needed. When two warps share a chunk, `hand_over` takes the
// inverse's transposed blocks from one to the other.
template <Part PART, class GetGates, class HandOver>
DEVICE void prepare_chunk(Stage stage, float scale, u32 lane, GetGates get_gates, HandOver hand_over) {
  constexpr bool FOR_STATE = PART != Part::outputs, FOR_OUTPUTS = PART != Part::state;
  const Gram<PART> gram(stage.tiles, lane);
  const Gates gates = get_gates();
  const float key_scale = inverse_norm(stage.tiles + KEYS, lane);
  const float query_scale = FOR_OUTPUTS ? inverse_norm(stage.tiles + QUERIES, lane) : 1.0f;
  if constexpr (FOR_OUTPUTS || !SHORT) store_factors(stage, gates.running, key_scale, query_scale * scale, lane);
  const Spread logs(gates.running, lane), strengths(gates.strength, lane);
  const Spread key_scales(key_scale, lane), query_scales(query_scale, lane);

  Blocks joins = {}, inverse = {}, transposed = {};
  float scores[4][4][2] = {};  // Q K^T * D in fp32, since q may have any size
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      float join[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int below = j < i ? 1 : int(lane / 4) - int(lane % 4 * 2 + n);
        const float decay = fast_exp2(logs.row[i] - logs.column[j][n]);
        float key = gram.key(i, j, n) * decay, query = gram.query(i, j, n) * decay;
        if constexpr (NORMALISE) {
          key *= key_scales.row[i] * key_scales.column[j][n];
          query *= query_scales.row[i] * key_scales.column[j][n];
        }
        join[n] = below > 0 ? -strengths.row[i] * key : 0.0f;
        scores[i][j][n] = below >= 0 ? query : 0.0f;
      }
      joins[i][j] = pack<f16>(join[0], join[1]);
    }
  const float last = __shfl_sync(ALL_LANES, gates.running, 31);
  const Spread remaining(fast_exp2(last - gates.running) * key_scale, lane);
  if constexpr (FOR_STATE) invert(inverse, transposed, joins, lane);
  hand_over(transposed);

  float solved[2][4][4] = {};
#pragma unroll
  for (int m = 0; m < (FOR_OUTPUTS ? 4 : 0); ++m)
#pragma unroll
    for (int j = 0; j <= m; ++j)
#pragma unroll
      for (int i = m / 2 * 2; i < 4; i += 2) solve(solved[i / 2][j], scores[i][m], scores[i + 1][m], transposed[m][j]);
  if constexpr (FOR_STATE)
    store_mixer(stage.tiles + TO_STATE, lane, [&](int i, int j, int n) {
      const Pair pair = unpack<f16>(inverse[i][j]);
      return (n ? pair.y : pair.x) * (remaining.row[i] * strengths.column[j][n]);
    });
  if constexpr (FOR_OUTPUTS)
    store_mixer(stage.tiles + TO_OUTPUT, lane, [&](int i, int j, int n) {
      return solved[i / 2][j][i % 2 * 2 + n] * (scale * strengths.column[j][n]);
    });
}
