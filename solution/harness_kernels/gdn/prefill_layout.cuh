// The kernel's arguments, a block's share of the work, and its shared memory.
#pragma once
#include "prefill_ptx.cuh"
// Types, strides and options of this build, written by prefill_cuda.py.
#include "prefill_settings.h"

constexpr int HEAD_SIZE = 128;
constexpr int CHUNK = 32;
constexpr int VALUE_TILES = WHOLE_HEAD ? 2 : 1;  // of 64 channels
constexpr int SCAN_WARPS = 4 * VALUE_TILES;
constexpr int STAGES = 12 - SCAN_WARPS;  // Each has its own feeding warp.
constexpr int THREADS = 32 * (SCAN_WARPS + STAGES);
constexpr u32 ALL_LANES = 0xffffffff;

struct Arguments {
  const Offset* cu_seqlens;
  i32 tokens, sequences;
  i32 split;          // 2^split blocks share a head's rows: 0 with WHOLE_HEAD, else 1, 2 or 3.
  i32 tail;           // If not 0, the grid has two layers, and the second writes the last tail / 256 of the outputs.
  i32 longest_first;  // Needs sequences <= THREADS.
  i32 prefetch;
  float scale;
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
  i32 source_count, target_count;
};

struct Maps { TensorMap q, k, v; };

// Rows [first_row, first_row + rows) of one head's state, for one sequence.
struct Share { u32 sequence, head, first_row, rows; };

struct Span { int start, length; };

DEVICE Span after_chunks(Span tokens, int chunks) {
  return {tokens.start + chunks * CHUNK, tokens.length - chunks * CHUNK};
}

// What a block does of its sequence. A scan is faster when it writes no outputs, so a second block can run
// ahead silently and take over the tail. It repeats the first one's work on the state, and never waits for it.
struct Leg {
  Span tokens;
  u32 silent_chunks;
  bool is_last;
  DEVICE Leg(const Arguments& args, Span sequence)
      : tokens(sequence), silent_chunks(0), is_last(args.tail == 0 || blockIdx.y == 1) {
    const u32 chunks = u32(sequence.length + CHUNK - 1) / CHUNK, tail = chunks * args.tail / 256;
    if (blockIdx.y == 1) silent_chunks = chunks - tail;
    else if (tail > 0) tokens.length = (chunks - tail) * CHUNK;
  }
};

// A load that the compiler leaves where it stands, so that its latency overlaps what was meant to.
template <class T> DEVICE T load_now(const T* address) {
  if constexpr (same<T, bf16> || same<T, f16>) return {load_now(&address->bits)};
  else return *static_cast<const volatile T*>(address);
}

// A sequence's entries of cu_seqlens. Nothing waits for them until `span` is asked for.
struct Offsets {
  Offset start, end;
  DEVICE Offsets(const Arguments& args, u32 sequence)
      : start(load_now(args.cu_seqlens + sequence * OFFSET_STRIDE)),
        end(load_now(args.cu_seqlens + (sequence + 1) * OFFSET_STRIDE)) {}
  DEVICE Span span(i64 tokens) const {
    auto clamped = [&](i64 offset) { return offset < 0 ? 0 : int(offset < tokens ? offset : tokens); };
    const int length = clamped(end) - clamped(start);
    return {clamped(start), length > 0 ? length : 0};
  }
};

// A tile is 32 rows of 128 bytes. The 16-byte pieces of a row are permuted as the tensor cores expect,
// which also keeps eight rows of one piece in different banks.
constexpr u32 TILE = 4096, HALF = 2 * TILE;
DEVICE u32 piece_at(u32 tile, u32 row, u32 piece) { return tile + row * 128 + ((piece ^ (row & 7)) << 4); }

// A piece further on from `place`. The steps must share no bit with its row and piece; as constants they
// then cost at most one instruction. Keys and queries have 16 pieces per row, in two tiles HALF apart.
DEVICE u32 beyond(u32 place, u32 rows, u32 pieces) {
  return (place ^ ((pieces ^ rows) & 7) << 4) + rows * 128 + pieces / 8 * HALF;
}

// The lane's address for `load_blocks` to give 16 rows as the b operands of two products, one after another.
DEVICE u32 column_place(u32 tile, u32 lane) { return piece_at(tile, lane / 16 * 8 + lane % 8, lane / 8 % 2); }

// A stage holds one chunk. The two mixers are fp32, with each 8 columns in the order 0 2 4 6 1 3 5 7: in
// that order, the sum of one product is the tf32 operand of the next without moving between lanes.
constexpr u32 KEYS = 0, QUERIES = TILE, TO_STATE = 4 * TILE, TO_OUTPUT = 5 * TILE, VALUES = 6 * TILE;
constexpr u32 STAGE_BYTES = VALUES + VALUE_TILES * TILE;
// What multiplies each token's K S^T and Q S^T, in the order 0 1 8 9 16 17 24 25 2 3 ...; the chunk's decay.
constexpr u32 KEY_FACTORS = 0, QUERY_FACTORS = 4 * CHUNK, KEPT = 8 * CHUNK, FACTOR_BYTES = KEPT + 16;

struct Stage {
  u32 tiles, factors;
  // Barriers, in the order of a chunk's life:
  u32 fetched;  // TMA has brought its tokens
  u32 ready;    // the scan may read it
  u32 scanned;  // its outputs have replaced its values
};

DEVICE Stage stage_at(u32 index) {
  const u32 base = shared_base(), factors = base + STAGES * STAGE_BYTES + index * (FACTOR_BYTES + 32);
  const u32 barriers = factors + FACTOR_BYTES;
  return {base + index * STAGE_BYTES, factors, barriers, barriers + 8, barriers + 16};
}

static_assert(SHARED_BYTES >= STAGES * (STAGE_BYTES + FACTOR_BYTES + 32) && BLOCK_THREADS == THREADS);

template <class T> DEVICE float widen(T x) {
  if constexpr (same<T, float>) return x;
  else return unpack<T>(x.bits).x;
}
