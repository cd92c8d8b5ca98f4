// The 2048 best tokens of each row, as rows of the paged cache, and then -1.
//
//     score[t] = sum over heads of weights[h] relu(q[h] . key[t] scale[t]),   t < length
//
// A row of at most 2048 tokens is listed without scores. Longer rows are dealt to the clusters in turn: every
// block scores some pages and sends the scores to the first, which selects.
#include "settings.h"  // THREADS, SHARED_BYTES, CLUSTER, CAPACITY, WGMMA
#include "select.cuh"

constexpr u32 HEADS = 64, KEY_BYTES = 128, PAGE_BYTES = PAGE * (KEY_BYTES + 4);
constexpr u32 MOVERS = 256;               // threads that list a short row, or fetch the queries
constexpr bool IN_SHARED = CAPACITY > 0;  // CAPACITY is the pages whose scores a block can hold

struct Arguments {
  const i32 *lengths, *table;  // [B], [B, columns]
  i32* chosen;                 // [B, 2048]
  const u8* q;                 // [B, 64, 128] e4m3
  const u8* cache;             // [pages] of 64 x 128 e4m3, then 64 scales
  const float* weights;        // [B, 64]
  float* scratch;              // [clusters, columns * 64], unless IN_SHARED
  u32 batch, columns, pages;
};

struct Shared {
  u8 queries[2][HEADS][128];  // f16, swizzled
  alignas(16) float weights[HEADS];
  alignas(16) float scores[IN_SHARED ? CAPACITY * PAGE : 1];
  i32 pages[IN_SHARED ? CAPACITY : 1];
  Selection selection;
  u64 received;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE u32 clamp_length(const Arguments& args, i32 length) {
  return min(u32(max(length, 0)), args.columns * PAGE);
}

// Writes the row if it needs no scores. Table and length are read together.
DEVICE void list_tokens(const Arguments& args, u32 row) {
  const u32 first = 4 * threadIdx.x;
  u32 pages[2];
#pragma unroll
  for (u32 i = 0; i < 2; ++i) {
    const u32 column = (first + 4 * MOVERS * i) / PAGE;
    pages[i] = column < args.columns ? load_word(args.table + u64(row) * args.columns + column) : 0;
  }
  const u32 length = clamp_length(args, load_word(args.lengths + row));
#pragma unroll
  for (u32 i = 0; i < 2; ++i) {
    const u32 token = first + 4 * MOVERS * i;
    Quad rows;
#pragma unroll
    for (u32 n = 0; n < 4; ++n) rows.word[n] = token + n < length ? pages[i] * PAGE + token % PAGE + n : ~0u;
    if (length <= TOP_K) *reinterpret_cast<Quad*>(args.chosen + u64(row) * TOP_K + token) = rows;
  }
}

// The order of channels in a product is free, so a lane takes 16 neighbours at a time, of q and keys alike.
// Hopper's FP8 products keep too few bits for a cut near zero, so both become f16.
DEVICE u8* query_piece(Shared& shared, u32 head, u32 step, u32 half) {
  return shared.queries[step / 4][head] + 16 * ((step % 4 * 2 + half) ^ head % 8);
}

struct Queries {
  Quad quads[2];
  u32 weight;
};

DEVICE Queries load_queries(const Arguments& args, u32 row) {
  Queries queries;
  const u8* start = args.q + (u64(row) * HEADS + threadIdx.x / 4) * KEY_BYTES + lane() % 4 * 16;
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    if (threadIdx.x < MOVERS) queries.quads[i] = load_quad(start + 64 * i);
  queries.weight = threadIdx.x < HEADS ? load_word(args.weights + u64(row) * HEADS + threadIdx.x) : 0;
  return queries;
}

DEVICE void share_queries(Shared& shared, const Queries& queries) {
#pragma unroll
  for (u32 i = 0; i < 8; ++i) {
    const Twin halves = e4m3_to_f16(queries.quads[i / 4].word[i % 4]);
#pragma unroll
    for (u32 half = 0; half < 2; ++half)
      reinterpret_cast<u32*>(query_piece(shared, threadIdx.x / 4, i, half))[lane() % 4] = halves.word[half];
  }
  if (threadIdx.x < HEADS) shared.weights[threadIdx.x] = __uint_as_float(queries.weight);
  if (WGMMA) fence_async();
}

// Four warps share a page. Lane 4g + c holds keys g and g + 8 of its warp's 16.
struct Keys {
  Quad channels[2][2];
  u32 scales[2];
};

DEVICE Keys load_keys(const Arguments& args, u32 page) {
  const u8* start = args.cache + u64(min(page, args.pages - 1)) * PAGE_BYTES;
  const u32 key = warp() % 4 * 16 + lane() / 4;
  const u8 *channels = start + key * KEY_BYTES + lane() % 4 * 16, *scale = start + PAGE * KEY_BYTES + 4 * key;
  return {{{load_quad(channels), load_quad(channels + 64)},
           {load_quad(channels + 8 * KEY_BYTES), load_quad(channels + 8 * KEY_BYTES + 64)}},
          {load_word(scale), load_word(scale + 32)}};
}

// The score of key g in even lanes, and of key g + 8 in odd ones.
DEVICE float score(Shared& shared, const Keys& keys) {
  Quad wide[8];
#pragma unroll
  for (u32 step = 0; step < 8; ++step)
#pragma unroll
    for (u32 n = 0; n < 2; ++n) {
      const Twin halves = e4m3_to_f16(keys.channels[n][step / 4].word[step % 4]);
      wide[step].word[n] = halves.word[0], wide[step].word[2 + n] = halves.word[1];
    }

  float dots[32] = {};
  if constexpr (WGMMA) {
#pragma unroll
    for (u32 i = 0; i < 32; ++i) pin(dots[i]), pin(wide[i / 4].word[i % 4]);
    begin_wgmma();
#pragma unroll
    for (u32 step = 0; step < 8; ++step) wgmma_f16(dots, wide[step], query_piece(shared, 0, step, 0));
    commit_wgmma(), await_wgmma<0>();
#pragma unroll
    for (float& dot : dots) pin(dot);
  } else {
#pragma unroll
    for (u32 step = 0; step < 8; ++step)
#pragma unroll
      for (u32 n = 0; n < 4; ++n) {
        const Quad q =
            load_blocks(query_piece(shared, 16 * n + lane() / 16 * 8 + lane() % 8, step, lane() / 8 % 2));
        mma<f16>(dots + 8 * n, wide[step], q.word[0], q.word[1]);
        mma<f16>(dots + 8 * n + 4, wide[step], q.word[2], q.word[3]);
      }
  }

  float sums[2] = {};
#pragma unroll
  for (u32 n = 0; n < 8; ++n) {
    const Pair weights = *reinterpret_cast<const Pair*>(&shared.weights[8 * n + lane() % 4 * 2]);
#pragma unroll
    for (u32 i = 0; i < 4; ++i)
      sums[i / 2] +=
          (i % 2 ? weights.y : weights.x) * fmaxf(dots[4 * n + i] * __uint_as_float(keys.scales[i / 2]), 0);
  }
  const bool odd = lane() % 2;
  const float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
  return sum + __shfl_xor_sync(ALL_LANES, sum, 2);
}

constexpr u32 STRIDE = CLUSTER * WARPS / 4;  // pages that a cluster scores at once
constexpr u32 DEPTH = IN_SHARED ? (CAPACITY + STRIDE - 1) / STRIDE : 2;  // pages that a warp has in flight

// The shuffle tells the compiler that lanes agree.
DEVICE u32 first_column() { return blockIdx.x % CLUSTER + CLUSTER * __shfl_sync(ALL_LANES, warp() / 4, 0); }

// A row's length, and the first pages that this warp would score.
struct Row {
  u32 length, pages[DEPTH];
};

DEVICE Row load_row(const Arguments& args, u32 row) {
  Row found = {};
  const u32 first = first_column();
  if (row < args.batch) {
    found.length = load_word(args.lengths + row);
#pragma unroll
    for (u32 i = 0; i < DEPTH; ++i)
      found.pages[i] =
          load_word(args.table + u64(row) * args.columns + min(first + i * STRIDE, args.columns - 1));
  }
  return found;
}

// `turn` counts the rows that this cluster has done.
DEVICE void rank_row(Shared& shared, const Arguments& args, u32 row, u32 length, u32 (&pages)[DEPTH],
                     u32 turn) {
  const u32 rank = blockIdx.x % CLUSTER, used = (length + PAGE - 1) / PAGE;
  const i32* table = args.table + u64(row) * args.columns;
  float* scores = IN_SHARED ? shared.scores : args.scratch + u64(blockIdx.x / CLUSTER) * args.columns * PAGE;
  const auto load_page = [&](u32 column) { return load_word(table + min(column, used - 1)); };

  u32 first = first_column();
  const Queries queries = load_queries(args, row);
  const u32 listed_page = IN_SHARED && rank == 0 && threadIdx.x < CAPACITY ? load_page(threadIdx.x) : 0;
  if (turn > 0) __syncthreads(), release_to_cluster();  // The last row's queries and scores have been read.
  Keys keys[DEPTH];
#pragma unroll
  for (u32 i = 0; i < DEPTH; ++i)
    if (first + i * STRIDE < used) keys[i] = load_keys(args, pages[i]);
  if (rank == 0) {
    if (IN_SHARED && threadIdx.x == 0) arrive_expecting(&shared.received, used * PAGE * sizeof(float));
    reset(shared.selection);
    if (IN_SHARED && threadIdx.x < CAPACITY) shared.pages[threadIdx.x] = listed_page;
  }
  if (threadIdx.x < MOVERS) share_queries(shared, queries);
  __syncthreads();
  await_cluster();

  do {
#pragma unroll
    for (u32 i = 0; i < DEPTH; ++i) {
      const u32 column = first + i * STRIDE, next = column + DEPTH * STRIDE;
      if (column >= used) break;
      if (!IN_SHARED) pages[i] = load_page(next);
      const float sum = score(shared, keys[i]);
      if (!IN_SHARED && next < used) keys[i] = load_keys(args, pages[i]);
      float* target = scores + column * PAGE + warp() % 4 * 16 + lane() % 2 * 8 + lane() / 4;
      if (lane() % 4 < 2) {
        if (IN_SHARED) send(0, target, sum, &shared.received);
        else *target = sum;
      }
      __syncwarp();
    }
  } while (!IN_SHARED && (first += DEPTH * STRIDE) < used);
  if (!IN_SHARED) release_to_cluster(), await_cluster();
  if (rank != 0) return;

  i32* chosen = args.chosen + u64(row) * TOP_K;
  if constexpr (IN_SHARED) {
    await_sent(&shared.received, turn % 2);
    select<CAPACITY * PAGE / THREADS, true>(shared.selection, scores, length, shared.pages, chosen);
  } else {
    select<16, false>(shared.selection, scores, length, table, chosen);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    top_k(const __grid_constant__ Arguments args) {
  Shared& shared = shared_memory<Shared>();
  // Which row is long is not known until the lengths arrive, so each lane looks at one row.
  Row own = load_row(args, lane());
  if (threadIdx.x == 0) init_barrier(&shared.received, 1), publish_barriers();
  __syncwarp();
  arrive_in_cluster();

  // Short rows are dealt from the last block down, and long ones from the first cluster up.
#pragma unroll 1
  for (u32 row = gridDim.x - 1 - blockIdx.x; row < args.batch; row += gridDim.x)
    if (threadIdx.x < MOVERS) list_tokens(args, row);
  __syncwarp();

  u32 turn = 0, to_skip = blockIdx.x / CLUSTER;
#pragma unroll 1
  for (u32 first = 0; first < args.batch; first += 32) {
    if (first > 0) own = load_row(args, first + lane());
    const u32 length = clamp_length(args, own.length);
#pragma unroll 1
    for (u32 long_rows = __ballot_sync(ALL_LANES, length > TOP_K); long_rows; long_rows &= long_rows - 1) {
      if (to_skip-- > 0) continue;
      const u32 at = __ffs(long_rows) - 1;
      u32 pages[DEPTH];
#pragma unroll
      for (u32 i = 0; i < DEPTH; ++i) pages[i] = __shfl_sync(ALL_LANES, own.pages[i], at);
      rank_row(shared, args, first + at, __shfl_sync(ALL_LANES, length, at), pages, turn++);
      __syncwarp();
      to_skip = gridDim.x / CLUSTER - 1;
    }
  }
  if (turn == 0) await_cluster();
}
