// What the blocks of tiles.cu share, and what the warps of a block do.
#pragma once
#include "ring.cuh"

// A tile is TILE_ROWS pairs by two halves of 128 weight rows, summed in steps of one block. In the first product
// a half is 64 rows of the up projection and the gate's matching 64; in the second, a block of the output.
constexpr u32 UP_COLUMNS = INNER_BLOCKS, DOWN_COLUMNS = HIDDEN_BLOCKS / 2;
constexpr u32 PRODUCT_WARPS = TILE_ROWS / 16, FEEDERS = 64;
constexpr u32 STAGES = 4;
static_assert(TILE_ROWS == 1 << 7);

// A row's scales are padded to whole 16 bytes.
constexpr u32 X_SCALES = 4 * divide_up(HIDDEN_BLOCKS, 4), INNER_SCALES = 4 * divide_up(INNER_BLOCKS, 4);
constexpr u32 OPENS = 1u << 31;  // marks a token's pair with its lowest local expert

struct alignas(8) Entry {
  u32 token;  // with OPENS
  float weight;
};

// Zeroed during the routing.
struct Progress {
  u32 tickets;
  u32 summed[DOWN_COLUMNS];  // for each column of the output, the row tiles that have added to it
  u32 written[1];            // for each row tile, the blocks of `inner` that are written
};

// As in tiles.py. Each expert's pairs fill whole row tiles, and those of all experts are numbered in turn.
struct Scratch {
  Entry* lists;  // [LOCAL_EXPERTS, tokens], in no order
  u8* unserved;  // [tokens]: whether a token chose no local expert
  Progress* progress;
  float* x_scale;      // [tokens, X_SCALES]
  u8* inner;           // [most_tiles TILE_ROWS, INTERMEDIATE] e4m3
  float* inner_scale;  // [most_tiles TILE_ROWS, INNER_SCALES]
  u32 most_tiles;
};

enum class Kind : u32 { up, down, stop };

struct Tile {
  Kind kind;
  u32 expert, column;
  u32 row_tile;
  u32 rows;   // that hold a pair
  u32 alone;  // whether no other tile reads these weights
  Entry entries[TILE_ROWS];
  Pair weight_scales[X_SCALES > INNER_SCALES ? X_SCALES : INNER_SCALES][2];  // by step, half and 64 rows
  float largest[2][TILE_ROWS / 2];  // of each half and row, where two warps share a row
};

struct Stage {
  u8 values[TILE_ROWS][BLOCK];
  u8 weights[2][BLOCK][BLOCK];
};

// Where a warp stands among the stages. The rows' scales come for four steps at once, with the first of them.
struct Turns {
  Turn<STAGES> stage;
  u32 earlier_fours = 0;  // of the tiles before this

  DEVICE u32 scales_slot(u32 step) const { return (earlier_fours + step / 4) % STAGES; }
  DEVICE void end_tile(u32 steps) { earlier_fours += divide_up(steps, 4); }
};

struct Shared {
  Stage stages[STAGES];
  u8 staging[PRODUCT_WARPS][16][128];  // where a warp turns fragments into rows
  float scales[STAGES][TILE_ROWS][4];
  Tile tiles[2];
  u32 loads[LOCAL_EXPERTS];  // the lists' lengths
  u32 height_log2;           // of the pairs to a row tile
  u32 chunk;
  Ring<STAGES> stage_ring;
  Ring<2> tile_ring;
  u64 may_write[2], finished[2];  // for each of `tiles`
  u64 next_wanted;

  DEVICE u32 row_tiles(u32 expert) const { return (loads[expert] + (1 << height_log2) - 1) >> height_log2; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
