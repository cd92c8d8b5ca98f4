// Brings the tiles' keys to shared memory.
#pragma once
#include "layout.cuh"

// STREAMING keys are unlikely to be read again, so they push nothing else out of L2.
DEVICE void copy_piece(u8* target, const u8* source, bool live) {
  if constexpr (STREAMING) start_copy_with(evict_first(), target, source, live);
  else start_copy(target, source, live);
}

// The warp's four rows of ckv from `first` on, in pieces, which arrive soonest.
DEVICE void fetch_in_pieces(Shared& shared, const Arguments& args, u32 stage, u32 first, u32 index) {
#pragma unroll
  for (u32 n = 0; n < 4; ++n) {
    const u32 row = __shfl_sync(ALL_LANES, index, first + n);
    u8* target = shared.keys[stage][first + n] + 16 * lane();
    const u8* source = args.ckv + u64(row) * args.ckv_stride + 16 * lane();
    copy_piece(target, source, row < args.rows);
    copy_piece(target + 512, source + 512, row < args.rows);
  }
}

// Eight lanes' row of ckv by TMA, which leaves the multiprocessor's own path to shared memory free.
DEVICE void fetch_whole(u8* target, const Arguments& args, u32 row, u64* filled) {
  if (row >= args.rows) {
#pragma unroll
    for (u32 at = 0; at < CKV_BYTES; at += 128) start_copy(target + at + lane() % 8 * 16, args.ckv, false);
  } else if (lane() % 8 == 0) {
    copy_bytes<STREAMING>(target, args.ckv + u64(row) * args.ckv_stride, CKV_BYTES, filled);
  }
  __syncwarp();
}

// A warp fetches four keys at a time. Each lane has one of the tile's indices. Padding becomes zeros.
DEVICE void fetch_keys(Shared& shared, const Arguments& args, u32 stage, u32 index) {
  if (__ballot_sync(ALL_LANES, index < args.rows)) {
#pragma unroll
    for (u32 done = 0; done < TILE; done += FETCHERS / 8) {
      const u32 first = done + 4 * (SUMMERS_FETCH ? warp() : warp() - WORKERS / 32);
      const u32 own = __shfl_sync(ALL_LANES, index, first + lane() / 8);
      u8* target = shared.keys[stage][first + lane() / 8];
      if constexpr (SUMMERS_FETCH) fetch_in_pieces(shared, args, stage, first, index);
      else fetch_whole(target, args, own, &shared.filled[stage]);
      copy_piece(target + CKV_BYTES + lane() % 8 * 16, args.kpe + u64(own) * args.kpe_stride + lane() % 8 * 16,
                 own < args.rows);
    }
  }
  arrive_after_copies(&shared.filled[stage]);
}

DEVICE void fetch_turn(Shared& shared, const Arguments& args, u32 turn) {
  fetch_keys(shared, args, turn % STAGES, shared.indices[(rank() + turn * CLUSTER) * TILE + lane()]);
}

// Keys are asked for as soon as their own indices arrive, before the block knows the whole row.
DEVICE void fetch_first_tiles(Shared& shared, const Arguments& args, const u32 (&first)[STAGES]) {
#pragma unroll
  for (u32 stage = 0; stage < STAGES; ++stage) fetch_keys(shared, args, stage, first[stage]);
}

// Whether the block has a valid index so many turns on, or later. `ahead` is from `deal`.
DEVICE bool goes_on(u64 ahead, u32 turns) {
  return CLUSTER * STAGES < TILES && ahead >> turns * CLUSTER % TILES;
}

// For warps that do nothing else.
DEVICE void fetch_later_tiles(Shared& shared, const Arguments& args) {
  bar_sync(ROW_KNOWN, THREADS);
  u64 ahead = deal(shared).own;
  await_cluster();
#pragma unroll 1
  for (u32 turn = STAGES; goes_on(ahead, STAGES); ++turn, ahead >>= CLUSTER) {
    bar_sync(SUMMED + turn % STAGES, SUMMERS + FETCHERS);
    fetch_turn(shared, args, turn);
  }
  await_copies();
}
