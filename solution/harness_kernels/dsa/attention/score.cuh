// The scoring warps: they hold the queries in registers, and turn each tile's keys into weights.
#pragma once
#include "layout.cuh"

DEVICE void fetch_queries(Shared& shared, const Arguments& args) {
  const u32 thread = threadIdx.x % SCORERS;
  const u8* nope = args.q_nope + u64(token()) * HEADS * CKV_BYTES + 16 * thread;
#pragma unroll
  for (u32 i = 0; i < 8; ++i)
    start_copy(shared.queries[2 * i + thread / 64] + thread % 64 * 16, nope + i * 16 * SCORERS);
  start_copy(shared.queries[thread / 8] + CKV_BYTES + thread % 8 * 16,
             args.q_pe + u64(token()) * HEADS * KPE_BYTES + 16 * thread);
}

DEVICE void share_row(Shared& shared, const Arguments& args, const Quad (&row)[4]) {
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32* four = row[i].word;
    const u32 live = __ballot_sync(ALL_LANES, min(min(four[0], four[1]), min(four[2], four[3])) < args.rows);
    reinterpret_cast<Quad*>(shared.indices)[i * SCORERS + threadIdx.x % SCORERS] = row[i];
    if (lane() == 0) reinterpret_cast<u32*>(shared.live)[4 * i + warp() % 4] = live;
  }
}

// A warp takes eight keys of the tile.
DEVICE void weigh(Shared& shared, const Arguments& args, const Quad (&queries)[36], u32 stage, const u8* keys,
                  const bool (&valid)[2]) {
  float sums[4][4] = {};  // Four chains of dependent products are shorter than one.
#pragma unroll
  for (u32 step = 0; step < 36; step += 2) {
    const Quad key = load_blocks(keys + 32 * step);
    mma<bf16>(sums[step % 4], queries[step], key.word[0], key.word[1]);
    mma<bf16>(sums[step % 4 + 1], queries[step + 1], key.word[2], key.word[3]);
  }
  const float unless_wild = __ballot_sync(ALL_LANES, valid[0] || valid[1]) ? 0 : NO_SCORE;
  float x[4], level[] = {unless_wild, unless_wild};
  bool tame = true;
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    x[i] = ((sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i])) * args.scale;  // 0 for padding
    tame &= fabsf(x[i]) < TAME;
    if (!valid[i % 2]) x[i] = NO_SCORE;
  }
  const u32 wild = __ballot_sync(ALL_LANES, !tame);
  if (wild) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      float most = fmaxf(x[2 * half], x[2 * half + 1]);
      most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 1));
      // A whole number, so that weights are rescaled exactly.
      level[half] = rintf(fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 2)));
      x[2 * half] -= level[half], x[2 * half + 1] -= level[half];
    }
  }
  // Two terms of bf16. With one, about one run of the contest in 200 would have an element out of tolerance.
  u32 terms[2][2];
#pragma unroll
  for (u32 half = 0; half < 2; ++half) {
    const float even = fast_exp2(x[2 * half]), odd = fast_exp2(x[2 * half + 1]);
    const u32 first = terms[0][half] = pack<bf16>(even, odd);
    terms[1][half] =
        pack<bf16>(even - __uint_as_float(first << 16), odd - __uint_as_float(first & 0xffff0000));
  }
#pragma unroll
  for (u32 term = 0; term < 2; ++term)
    reinterpret_cast<Pair*>(&shared.weights[stage][(warp() & 2) + term][lane()])[warp() % 2] = {
        __uint_as_float(terms[term][0]), __uint_as_float(terms[term][1])};
  if (lane() % 4 < 2)
    shared.levels[stage][warp() % 4][lane() % 2 * 8 + lane() / 4] = lane() % 2 ? level[1] : level[0];
  if (lane() == 0) shared.wild[stage].word[warp() % 4] = wild;
}

DEVICE void score(Shared& shared, const Arguments& args, const Quad (&row)[4]) {
  grow_registers<232>();
  share_row(shared, args, row);
  bar_arrive(ROW_KNOWN, THREADS);
  await_cluster();  // Not later: under racecheck, no thread passes this barrier until all wait at it.
  await_copies();
  bar_sync(SCORERS_READY, SCORERS);
  u64 ahead = deal(shared).own;
  if (!ahead) return;

  Quad queries[36];
#pragma unroll
  for (u32 step = 0; step < 36; ++step)
    queries[step] = load_blocks(shared.queries[lane() % 16] + 32 * step + lane() / 16 * 16);
#pragma unroll 1
  for (u32 turn = 0; ahead; ++turn, ahead >>= CLUSTER) {
    const u32 stage = turn % STAGES, key = warp() % 4 * 8;
    const u32* indices = &shared.indices[(rank() + turn * CLUSTER) * TILE + key + lane() % 4 * 2];
    const bool valid[] = {indices[0] < args.rows, indices[1] < args.rows};
    const u8* keys = shared.keys[stage][key + lane() % 8] + lane() / 8 * 16;
    await_barrier(&shared.filled[stage], turn / STAGES % 2);
    if (ahead & 1) weigh(shared, args, queries, stage, keys, valid);
    // `filled` alone keeps later weights from these, but racecheck cannot follow that through a third party.
    if (SUMMERS_FETCH) bar_arrive(WEIGHED + stage, WORKERS);
    else bar_sync(WEIGHED + stage, WORKERS);
  }
}
