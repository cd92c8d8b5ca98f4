// All of a chunk that does not depend on the state, computed by one warp.
// The symbols are those of prefill_triton.py. Matrices of a chunk are 4x4 blocks of 8x8, lower triangular.
#pragma once
#include "prefill_layout.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// log2 of the share of the state that a token keeps.
DEVICE float log2_decay(float g, float A_log, float bias) {
  if constexpr (DECAY == Decay::raw) {
    float x = g + bias, small = fast_exp2(-fabsf(x) * LOG2_E);
    // 1 + small rounds away the slow decays, so those take the series of log1p.
    float series = small * (1.0f - small * (0.5f - small * (1.0f / 3 - small * 0.25f)));
    g = -fast_exp2(A_log * LOG2_E) * (fmaxf(x, 0.0f) + (small < 0.03f ? series : LN_2 * fast_log2(1.0f + small)));
  }
  // The fast logarithm's error near 1 would add up over a long sequence.
  g = DECAY == Decay::linear ? log2f(g) : g * LOG2_E;
  return g < LOG_DECAY_FLOOR * LOG2_E ? LOG_DECAY_FLOOR * LOG2_E : g;
}

DEVICE float strength_of(float beta) {
  if constexpr (STRENGTH == Strength::logit) return fast_inverse(1.0f + fast_exp2(-beta * LOG2_E));
  return STRENGTH == Strength::one ? 1.0f : beta;
}

DEVICE float running_sum(float x, u32 lane) {
#pragma unroll
  for (u32 reach = 1; reach < 32; reach *= 2) {
    float earlier = __shfl_up_sync(ALL_LANES, x, reach);
    if (lane >= reach) x += earlier;
  }
  return x;
}

DEVICE float inverse_norm(u32 tile, u32 row) {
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

// Sums of 16 rows by 8 columns: [half][column block][2 * (row block % 2) + column % 2].
using Sums = float[2][4][4];

// The lower part of the tile's rows times the transposed keys.
DEVICE void multiply_by_keys(Sums& sums, u32 tiles, u32 tile, u32 lane) {
#pragma unroll
  for (int step = 0; step < HEAD_SIZE / 16; ++step) {
    Quad keys[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Quad rows = load_blocks(beyond(piece_at(tiles, lane % 16, lane / 16), 16 * half, 2 * step) + tile);
      keys[half] = load_blocks(beyond(column_place(tiles, lane), 16 * half, 2 * step) + KEYS);
#pragma unroll
      for (int j = 0; j < 2 * half + 2; ++j)
        mma<Element>(sums[half][j], rows, keys[j / 2].word[j % 2 * 2], keys[j / 2].word[j % 2 * 2 + 1]);
    }
  }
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

// Stores value(row block, column block, column % 2), and zero above the diagonal.
template <class Value> DEVICE void store_mixer(u32 tiles, u32 tile, u32 lane, Value value) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      Quad words;
#pragma unroll
      for (int n = 0; n < 4; ++n)
        words.word[n] = j + n / 2 <= i ? __float_as_uint(value(i, j + n / 2, n % 2)) : 0;
      store_blocks(beyond(piece_at(tiles, lane % 8, lane / 8), 8 * i, 2 * j) + tile, words);
    }
}

// Lane t brings token t's log2 decay and beta. Rows past the chunk's end are zero and do not decay.
// Without OUTPUTS, all that concerns the queries is left out.
template <bool OUTPUTS>
DEVICE void prepare_chunk(Stage stage, u32 round, float step, float strength, float scale, u32 lane) {
  const float running = running_sum(step, lane), last = __shfl_sync(ALL_LANES, running, 31);
  const Spread logs(running, lane), strengths(strength, lane);
  Sums key_key = {}, query_key = {};
  if (round > 0) await_barrier(stage.fetched, (round - 1) & 1);
  await_pieces<2>();
  __syncwarp();
  multiply_by_keys(key_key, stage.tiles, KEYS, lane);
  await_pieces<1>();
  __syncwarp();
  if constexpr (OUTPUTS) multiply_by_keys(query_key, stage.tiles, QUERIES, lane);
  const float key_scale = NORMALISE ? inverse_norm(stage.tiles + KEYS, lane) : 1.0f;
  const float query_scale = NORMALISE && OUTPUTS ? inverse_norm(stage.tiles + QUERIES, lane) : 1.0f;
  const Spread key_scales(key_scale, lane), query_scales(query_scale, lane);
  const Spread remaining(fast_exp2(last - running) * key_scale, lane);

  const float kept = fast_exp2(running);
  const u32 factor = stage.factors + 4 * (lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2);
  store_word(factor + KEY_FACTORS, __float_as_uint(kept * key_scale));
  store_word(factor + QUERY_FACTORS, __float_as_uint(kept * query_scale * scale));
  if (lane == 31) store_word(stage.factors + KEPT, __float_as_uint(kept));

  Blocks joins = {}, inverse = {}, transposed = {};
  u32 scores[4][4][2] = {};  // Q K^T * D in fp32, since q may have any size
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      float join[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int below = j < i ? 1 : int(lane / 4) - int(lane % 4 * 2 + n);
        const float decay = fast_exp2(logs.row[i] - logs.column[j][n]);
        float key = key_key[i / 2][j][i % 2 * 2 + n] * decay, query = query_key[i / 2][j][i % 2 * 2 + n] * decay;
        if constexpr (NORMALISE) {
          key *= key_scales.row[i] * key_scales.column[j][n];
          query *= query_scales.row[i] * key_scales.column[j][n];
        }
        join[n] = below > 0 ? -strengths.row[i] * key : 0.0f;
        scores[i][j][n] = below >= 0 ? __float_as_uint(query) : 0;
      }
      joins[i][j] = pack<f16>(join[0], join[1]);
    }
  invert(inverse, transposed, joins, lane);

  Sums solved = {};
#pragma unroll
  for (int m = 0; m < (OUTPUTS ? 4 : 0); ++m)
#pragma unroll
    for (int j = 0; j <= m; ++j) {
      const Pair b = unpack<f16>(transposed[m][j]);
#pragma unroll
      for (int i = m / 2 * 2; i < 4; i += 2) {
        const Quad a = {scores[i][m][0], scores[i + 1][m][0], scores[i][m][1], scores[i + 1][m][1]};
        mma<float>(solved[i / 2][j], a, __float_as_uint(b.x), __float_as_uint(b.y));
      }
    }
  store_mixer(stage.tiles, TO_STATE, lane, [&](int i, int j, int n) {
    const Pair pair = unpack<f16>(inverse[i][j]);
    return (n ? pair.y : pair.x) * (remaining.row[i] * strengths.column[j][n]);
  });
  if constexpr (!OUTPUTS) return;
  store_mixer(stage.tiles, TO_OUTPUT, lane, [&](int i, int j, int n) {
    return solved[i / 2][j][i % 2 * 2 + n] * (scale * strengths.column[j][n]);
  });
}
