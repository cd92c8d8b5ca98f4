// The two warps that fill the stages: weights by TMA, and the pairs' rows from wherever they lie.
#pragma once
#include "tiles_layout.cuh"

// The next tile is drawn this many steps early: enough to hide that, yet late enough to share the work evenly.
constexpr u32 NOTICE = 4;

// The loop must issue a step's copies faster than the tensor cores use them, so all addresses are in registers.
// Rows go in groups of 32; those past the last pair repeat it.
template <bool UP>
DEVICE void feed_tile(Shared& shared, const Call& call, const Weights& weights, const Scratch& scratch,
                      const Tile& tile, Turns& turns, u32 rank) {
  constexpr u32 STEPS = UP ? HIDDEN_BLOCKS : INNER_BLOCKS, SCALES = UP ? X_SCALES : INNER_SCALES;
  const u32 thread = 32 * rank + lane(), piece = thread % 8, top = thread / 8;  // eight threads to a row
  const u32 rows = uniform(tile.rows), first_pair = uniform(tile.row_tile) * TILE_ROWS;
  const u32 weight_row = uniform(UP ? tile.expert * 2 * INTERMEDIATE + (2 * tile.column + rank) * 64
                                    : tile.expert * HIDDEN + (2 * tile.column + rank) * BLOCK);
  const u64 policy = uniform(tile.alone) ? evict_first() : evict_normal();
  const auto source_row = [&](u32 row) {
    return u64(UP ? tile.entries[row].token & ~OPENS : first_pair + min(row, rows - 1));
  };
  const u8* sources[TILE_ROWS / 8];
  const float* scales[TILE_ROWS / FEEDERS];
#pragma unroll
  for (u32 i = 0; i < TILE_ROWS / 8; ++i)
    sources[i] = (UP ? call.x : scratch.inner) + source_row(top + 8 * i) * (STEPS * BLOCK) + 16 * piece;
#pragma unroll
  for (u32 i = 0; i < TILE_ROWS / FEEDERS; ++i)
    scales[i] = (UP ? scratch.x_scale : scratch.inner_scale) + source_row(thread + FEEDERS * i) * SCALES;
  u8* const first_target = &shared.stages[0].values[top][16 * (piece ^ top)];

#pragma unroll 1
  for (u32 step = 0; step < STEPS; ++step, turns.stage.advance()) {
    const u32 slot = turns.stage.slot, scales_slot = turns.scales_slot(step);
    if (step == (STEPS > NOTICE ? STEPS - NOTICE : 0) && thread == 0) arrive(&shared.next_wanted);
    shared.stage_ring.await_empty(turns.stage);
    u64& full = shared.stage_ring.full[slot];
    if (elected()) {  // each warp fetches a half
      arrive_expecting(&full, BLOCK * BLOCK);
      auto& half = shared.stages[slot].weights[rank];
      copy_box(half, UP ? weights.w1 : weights.w2, weight_row, step, &full, policy);
      if (UP) copy_box(half[64], weights.w1, weight_row + INTERMEDIATE, step, &full, policy);
    }
#pragma unroll
    for (u32 i = 0; i < TILE_ROWS / 8; ++i) {
      if (i % 4 == 0 && 8 * i >= rows) break;
      copy_16_bytes(first_target + slot * sizeof(Stage) + 8 * i * BLOCK, sources[i]);
    }
    if (step % 4 == 0)
#pragma unroll
      for (u32 i = 0; i < TILE_ROWS / FEEDERS; ++i)
        if (const u32 row = thread + FEEDERS * i; row < rows)
          copy_16_bytes(shared.scales[scales_slot][row], scales[i] + step);
    arrive_after_copies(&full);
#pragma unroll
    for (const u8*& source : sources) source += BLOCK, keep(source);
  }
  turns.end_tile(STEPS);
}

DEVICE void feed_tiles(Shared& shared, const Call& call, const Weights& weights, const Scratch& scratch, u32 rank) {
  Turns turns;
  for (Turn<2> turn;; shared.tile_ring.release(turn)) {
    shared.tile_ring.await_full(turn);
    const Tile& tile = shared.tiles[turn.slot];
    const Kind kind = Kind(uniform(u32(tile.kind)));
    if (kind == Kind::stop) return await_copies();
    if (kind == Kind::up) feed_tile<true>(shared, call, weights, scratch, tile, turns, rank);
    else feed_tile<false>(shared, call, weights, scratch, tile, turns, rank);
  }
}
