// The kernel's arguments, a block's share of the work, and its shared memory.
#pragma once
#include "prefill_ptx.cuh"
// Types, strides and options of this build, written by prefill_cuda.py.
#include "prefill_settings.h"

constexpr int HEAD_SIZE = 128;
constexpr int CHUNK = 32;
constexpr int SCAN_WARPS = 4;
constexpr int STAGES = 8;  // Each has its own preparing warp.
constexpr int THREADS = 32 * (SCAN_WARPS + STAGES);
constexpr u32 ALL_LANES = 0xffffffff;

struct Arguments {
  const Offset* cu_seqlens;
  const Element *q, *k, *v;
  const Gate* g;
  const Beta* beta;
  const ALog* A_log;
  const DtBias* dt_bias;
  const Source* source;
  Target* target;
  Element* out;
  const ReadSlot* read_slots;
  const WriteSlot* write_slots;
  float scale;
  i32 tokens, sequences, source_count, target_count;
  i32 split;          // 2^split blocks share a head: 1, 2 or 3.
  i32 longest_first;  // Needs sequences <= THREADS.
  i32 prefetch;
};

// Rows [first_row, first_row + rows) of one head's state, for one sequence.
struct Share { u32 sequence, head, first_row, rows; };

struct Span { int start, length; };

DEVICE Span span_of(const Arguments& args, u32 sequence) {
  const i64 tokens = args.tokens;
  auto offset = [&](u32 index) {
    const i64 value = args.cu_seqlens[index * OFFSET_STRIDE], capped = value < tokens ? value : tokens;
    return value < 0 ? 0 : int(capped);
  };
  int start = offset(sequence), end = offset(sequence + 1);
  return {start, end > start ? end - start : 0};
}

// A tile is 32 rows of 128 bytes. The 16-byte pieces of a row are permuted as the tensor cores expect,
// which also keeps eight rows of one piece in different banks.
constexpr u32 TILE = 4096;
DEVICE u32 piece_at(u32 tile, u32 row, u32 piece) { return tile + row * 128 + ((piece ^ (row & 7)) << 4); }

// A piece further on from `place`. The steps must share no bit with its row and piece; as constants they
// then cost at most one instruction. Keys and queries have 16 pieces per row, in two tiles.
DEVICE u32 beyond(u32 place, u32 rows, u32 pieces) {
  return (place ^ ((pieces ^ rows) & 7) << 4) + rows * 128 + pieces / 8 * TILE;
}

// The lane's address for `load_blocks` to give 16 rows as the b operands of two products, one after another.
DEVICE u32 column_place(u32 tile, u32 lane) { return piece_at(tile, lane / 16 * 8 + lane % 8, lane / 8 % 2); }

// A stage holds one chunk. The two mixers are fp32, with each 8 columns in the order 0 2 4 6 1 3 5 7: in
// that order, the sum of one product is the tf32 operand of the next without moving between lanes.
constexpr u32 KEYS = 0, QUERIES = 2 * TILE, VALUES = 4 * TILE, TO_STATE = 5 * TILE, TO_OUTPUT = 6 * TILE;
constexpr u32 STAGE_BYTES = 7 * TILE;
// Per two tokens, what multiplies their K S^T and then their Q S^T; last, the decay of the whole chunk.
constexpr u32 KEPT = 8 * CHUNK, FACTOR_BYTES = KEPT + 16;

struct Stage {
  u32 tiles, factors;
  u32 ready;   // barrier: the scan may read
  u32 vacant;  // barrier: the preparing warp may write
};

DEVICE Stage stage_at(int index) {
  u32 base = shared_base(), small = base + STAGES * STAGE_BYTES + index * (FACTOR_BYTES + 16);
  return {base + index * STAGE_BYTES, small, small + FACTOR_BYTES, small + FACTOR_BYTES + 8};
}

static_assert(SHARED_BYTES == STAGES * (STAGE_BYTES + FACTOR_BYTES + 16) && BLOCK_THREADS == THREADS);

template <class T> DEVICE float widen(T x) {
  if constexpr (same<T, float>) return x;
  else return unpack<T>(x.bits).x;
}
