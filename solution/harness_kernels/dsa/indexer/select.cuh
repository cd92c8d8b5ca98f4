// One block chooses the 2048 best of a row's scores, exactly and always in the same order.
//
// A histogram finds the bin that holds the cut. Tokens in higher bins are written in their own order, and
// the few in that bin are ranked against each other. Of equal scores, the earlier token wins.
#pragma once
#include "../ptx.cuh"

// THREADS comes from the build's settings.
constexpr u32 WARPS = THREADS / 32, PAGE = 64, BINS = 2 * THREADS;
constexpr u32 CONTENDERS = 256;  // With more than this in the cut's bin, the cut is found bit by bit.

struct Selection {
  alignas(8) u32 counts[BINS + 1];  // The last takes what lies past the row's end.
  u64 contenders[CONTENDERS];
  u32 totals[2][WARPS];
  u32 contender_count, cut_bin, above_cut, in_cut;
};

DEVICE void reset(Selection& selection) {
  reinterpret_cast<u64*>(selection.counts)[threadIdx.x] = 0;
  if (threadIdx.x == 0) selection.contender_count = 0;
}

// Integers that are ordered as the floats are.
DEVICE u32 ordered(float x) {
  const u32 bits = __float_as_uint(x);
  return bits ^ (bits >> 31 ? 0xffffffff : 0x80000000);
}
DEVICE float unordered(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 0x80000000 : 0xffffffff)); }

// Greater is better, and no two tokens are equal.
DEVICE u64 standing(float score, u32 token) { return u64(ordered(score)) << 32 | ~token; }

// Bins of equal width, best first. Leading bits of floats would crowd hundreds of scores into one bin.
// A poor range costs only time: a greater score never has a later bin.
struct Bins {
  float top, per_unit;
  DEVICE u32 of(float score) const {
    return __float_as_uint(fmaf(__saturatef((top - score) * per_unit), BINS - 1, 0x1p23f)) & 0xffff;
  }
};

// Every warp reads the same 128 scores, and so finds the same range.
DEVICE Bins sample_bins(const float* scores, u32 length) {
  const Floats four = *reinterpret_cast<const Floats*>(scores + lane() * ((length / 128 - 1) | 1) * 4);
  const float* x = four.at;
  const float most = unordered(__reduce_max_sync(ALL_LANES, ordered(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])))));
  const float least =
      unordered(__reduce_min_sync(ALL_LANES, ordered(fminf(fminf(x[0], x[1]), fminf(x[2], x[3])))));
  return {most + (most - least) * 0.25f, fast_inverse((most - least) * 1.5f)};
}

// The sum of `value`, which is the same in all lanes, over the first `warps` warps. Calls alternate `turn`.
DEVICE u32 sum_over_warps(Selection& selection, u32 turn, u32 value, u32 warps) {
  if (lane() == 0) selection.totals[turn][warp()] = value;
  __syncthreads();
  return __reduce_add_sync(ALL_LANES, lane() < warps ? selection.totals[turn][lane()] : 0);
}

DEVICE void find_cut_bin(Selection& selection) {
  const u32 first = selection.counts[2 * threadIdx.x], both = first + selection.counts[2 * threadIdx.x + 1];
  u32 through = both;
#pragma unroll
  for (u32 reach = 1; reach < 32; reach *= 2) {
    const u32 other = __shfl_up_sync(ALL_LANES, through, reach);
    if (lane() >= reach) through += other;
  }
  through += sum_over_warps(selection, 0, __reduce_add_sync(ALL_LANES, both), warp());
  const u32 before = through - both;
  if (before < TOP_K && TOP_K <= through) {
    const bool second = before + first < TOP_K;
    selection.cut_bin = 2 * threadIdx.x + second;
    selection.above_cut = second ? before + first : before;
    selection.in_cut = second ? both - first : first;
  }
  __syncthreads();
}

DEVICE i32 cache_row(const i32* pages, u32 token) { return pages[token / PAGE] * PAGE + token % PAGE; }

// For rows with many equal or nearly equal scores at the cut.
DEVICE void select_bit_by_bit(Selection& selection, const float* scores, u32 length, const i32* pages,
                              i32* chosen) {
  u64 cut = 0;
  u32 turn = 0, own;
  const u32 share = (length + THREADS - 1) / THREADS * 32, start = warp() * share + lane();
  const u32 end = min(length, (warp() + 1) * share);
#pragma unroll 1
  for (u64 bit = 1ull << 63;; bit >>= 1) {
    own = 0;
#pragma unroll 1
    for (u32 token = start; token < end; token += 32) own += standing(scores[token], token) >= (cut | bit);
    own = __reduce_add_sync(ALL_LANES, own);
    const u32 count = sum_over_warps(selection, turn ^= 1, own, WARPS);
    if (count >= TOP_K) cut |= bit;
    if (count == TOP_K) break;
  }
  u32 place = sum_over_warps(selection, turn ^ 1, own, warp());
#pragma unroll 1
  for (u32 token = start; token - lane() < end; token += 32) {
    const bool wins = token < end && standing(scores[token], token) >= cut;
    const u32 winners = __ballot_sync(ALL_LANES, wins);
    if (wins) chosen[place + __popc(winners << 1 << (31 - lane()))] = cache_row(pages, token);
    place += __popc(winners);
  }
}

// A thread looks at ITEMS scores at a time. With ONE_BATCH that is all of its share, and stays in registers.
template <u32 ITEMS, bool ONE_BATCH>
DEVICE void select(Selection& selection, const float* scores, u32 length, const i32* pages, i32* chosen) {
  const u32 batches = ONE_BATCH ? 1 : (length + ITEMS * THREADS - 1) / (ITEMS * THREADS);
  u32 start = warp() * batches * ITEMS * 32 + lane();
  pin(start);  // or each token's number takes a register for the whole kernel
  const Bins bins = sample_bins(scores, length);
  u32 bin[ITEMS];  // BINS past the row's end
  const auto load = [&](u32 batch) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      const u32 token = start + (batch * ITEMS + i) * 32;
      const u32 found = bins.of(ONE_BATCH || token < length ? scores[token] : 0);
      bin[i] = token < length ? found : BINS;
    }
  };

  for (u32 batch = 0; batch < batches; ++batch) {
    load(batch);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) atomicAdd(&selection.counts[bin[i]], 1);
  }
  __syncthreads();
  find_cut_bin(selection);
  const u32 cut_bin = selection.cut_bin, above_cut = selection.above_cut, in_cut = selection.in_cut;
  if (in_cut > CONTENDERS) return select_bit_by_bit(selection, scores, length, pages, chosen);

  u32 own = 0;
  for (u32 batch = 0; batch < batches; ++batch) {
    if (!ONE_BATCH) load(batch);
    u32 contending = 0;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) own += bin[i] < cut_bin, contending |= u32(bin[i] == cut_bin) << i;
    for (; contending; contending &= contending - 1) {
      const u32 token = start + (batch * ITEMS + __ffs(contending) - 1) * 32;
      selection.contenders[atomicAdd(&selection.contender_count, 1)] = standing(scores[token], token);
    }
  }
  u32 place = sum_over_warps(selection, 1, __reduce_add_sync(ALL_LANES, own), warp());

  for (u32 batch = 0; batch < batches; ++batch) {
    if (!ONE_BATCH) load(batch);
    i32 rows[ITEMS / 2];  // of the first token of each page
#pragma unroll
    for (u32 i = 0; i < ITEMS / 2; ++i) {
      const u32 page = warp() * batches * (ITEMS / 2) + batch * (ITEMS / 2) + i;
      rows[i] = ONE_BATCH || page * PAGE < length ? pages[page] * PAGE + lane() : 0;
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      const u32 winners = __ballot_sync(ALL_LANES, bin[i] < cut_bin);
      store_if(bin[i] < cut_bin, chosen + (place + __popc(winners & ((1u << lane()) - 1))),
               rows[i / 2] + i % 2 * 32);
      place += __popc(winners);
    }
  }

  // Eight lanes rank each contender.
  for (u32 first = 4 * warp(); first < in_cut; first += 4 * WARPS) {
    const u32 at = first + lane() / 8;
    const u64 contender = selection.contenders[min(at, in_cut - 1)];
    const i32 row = cache_row(pages, ~u32(contender));
    u32 better = 0;
    for (u32 other = lane() % 8; other < in_cut; other += 8)
      better += selection.contenders[other] > contender;
    // One byte for each of the warp's four contenders.
    better = __reduce_add_sync(ALL_LANES, better << (lane() & 24)) >> (lane() & 24) & 0xff;
    if (at < in_cut && lane() % 8 == 0 && above_cut + better < TOP_K) chosen[above_cut + better] = row;
  }
}
