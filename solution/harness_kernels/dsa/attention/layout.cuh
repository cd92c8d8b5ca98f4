// The arguments and shared memory of sparse attention, and how tiles are dealt to blocks.
#pragma once
#include "settings.h"  // THREADS, SHARED_BYTES, CLUSTER, STREAMING
#include "../ptx.cuh"

constexpr u32 SUMMERS = 256, SCORERS = 128, WORKERS = SUMMERS + SCORERS;
constexpr bool SUMMERS_FETCH = THREADS == WORKERS;  // Otherwise the rest of the threads do.
constexpr u32 FETCHERS = SUMMERS_FETCH ? SUMMERS : THREADS - WORKERS;
constexpr u32 HEADS = 16, TILE = 32, TILES = TOP_K / TILE, STAGES = 4;
constexpr u32 CKV_BYTES = 1024, KPE_BYTES = 128;
constexpr u32 ROW_BYTES = CKV_BYTES + KPE_BYTES + 16;  // The padding spreads eight rows over all banks.
constexpr u32 STRIPS = divide_up(16, CLUSTER);         // of 32 columns, that a block merges at most
constexpr u32 BF16_ONES = 0x3f803f80;
#define NO_SCORE __uint_as_float(0xff800000)

// Each stage has one of the last two.
enum NamedBarrier : u32 { BARRIERS_READY, SCORERS_READY, ROW_KNOWN, WEIGHED, SUMMED = WEIGHED + STAGES };

struct Arguments {
  const u32* indices;                // [T, 2048]
  const u8 *q_nope, *q_pe;           // [T, 16, 512], [T, 16, 64] bf16
  const u8 *ckv, *kpe;               // [rows, 512], [rows, 64] bf16
  u8* output;                        // [T, 16, 512] bf16
  float* lse;                        // [T, 16]
  u32 rows, ckv_stride, kpe_stride;  // strides in bytes
  float scale;                       // sm_scale log2(e)
};

// A weight is exp2(x - level), as bf16, which has the range of a float. So the level need not be the largest
// x. It is 0 for eight keys whose x are all this small, which spares the search for it and all rescaling.
constexpr float TAME = 40;

struct Shared {
  alignas(16) u8 keys[STAGES][TILE][ROW_BYTES];  // then the output, in a block that writes it alone
  alignas(16) u8 queries[HEADS][ROW_BYTES];
  alignas(16) u32 indices[TOP_K];
  Quad weights[STAGES][4][32];         // as operands, by 16 keys and term, and by lane
  float levels[STAGES][4][HEADS];      // by eight keys
  Quad wild[STAGES];                   // by eight keys: not 0 unless their x are tame
  Quad parts[CLUSTER][STRIPS][64];     // each sender's output, as f16
  Pair notes[CLUSTER][STRIPS][HEADS];  // its lse, and the unit of that output
  alignas(4) u8 live[TILES];           // not 0 if the tile has a valid index
  u64 filled[STAGES], got_notes, got_parts;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE u32 token() { return blockIdx.x / CLUSTER; }
DEVICE u32 rank() { return blockIdx.x % CLUSTER; }
DEVICE u32 own_strips() { return 16 % CLUSTER ? min(STRIPS, 16 - min(16u, rank() * STRIPS)) : STRIPS; }

// The first of unit, 2 unit, 4 unit and so on that is at least `least`.
__host__ __device__ constexpr u32 doubled(u32 unit, u32 least) {
  return unit < least ? doubled(2 * unit, least) : unit;
}
// Bits 0, CLUSTER, 2 CLUSTER and so on.
constexpr u64 TURNS = ~0ull / ((1u << CLUSTER) - 1) << (CLUSTER - TILES % CLUSTER) % CLUSTER | 1;

// Bit `turn * CLUSTER` of `own` is set if the block's tile of that turn has a valid index.
struct Deal {
  u64 own;
  u32 senders;
};

DEVICE Deal deal(const Shared& shared) {
  const u32 low = __ballot_sync(ALL_LANES, shared.live[lane()]),
            high = __ballot_sync(ALL_LANES, shared.live[32 + lane()]);
  const u64 live = u64(high) << 32 | low;
  constexpr u32 WIDEST = doubled(CLUSTER, TILES / 2);
  u64 senders = live;
#pragma unroll
  for (u32 width = WIDEST; width >= CLUSTER; width /= 2)
    senders = (senders | senders >> width) & ((1ull << width) - 1);
  return {live >> rank() & TURNS, u32(senders)};
}
