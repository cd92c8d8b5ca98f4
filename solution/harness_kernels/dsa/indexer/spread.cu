// As indexer.cu, for many rows or long ones: their pages are spread evenly over one block per multiprocessor.
//
// A block scores its runs of pages into scratch memory, and counts the scores by grade. The last block to
// finish a run of a row chooses that row's tokens, so no block ever waits for another.
#include "settings.h"  // THREADS, SHARED_BYTES, WGMMA
#include "runs.cuh"

constexpr u32 TEAMS = WARPS / 4;  // A run's pages are dealt in turn to teams of four warps.
// Buffers of a team, and pages that it has in flight. More only make every other load queue for longer.
constexpr u32 DEPTH = 3, AHEAD = DEPTH - 1;
constexpr u32 CLERK = THREADS - 1;  // It has no loads under way, for which its fence would wait.

struct Scratch {
  float* scores;  // [rows, columns * 64]: a row for each of the batch, or if that is larger two for each block
  u16* grades;    // the same
  u32* counts;    // [slots, GRADES], zero between launches. The place of grade 0 counts a row's finished pages.
};

struct Shared {
  SharedQueries queries;
  struct alignas(1024) {
    u8 bytes[PAGE_BYTES];  // swizzled in rows of 128: the keys, and then two rows of scales
  } pages[TEAMS][DEPTH];
  alignas(16) u32 counts[GRADES];
  Ranking ranking;
  u64 filled[TEAMS][DEPTH], emptied[TEAMS][DEPTH];
  Cursor cursor;
  bool last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Scored scratch_row(const Arguments& args, const Scratch& scratch, const Run& run) {
  const u32 row = args.batch > gridDim.x && run.whole() ? gridDim.x + run.slot : run.slot;
  const u64 start = u64(row) * args.columns * PAGE;
  return {scratch.scores + start, scratch.grades + start};
}

// Each lane has the page for one of 32 turns of its team.
DEVICE u32 load_pages(const Arguments& args, const Run& run, u32 turn) {
  const u32 index = (turn + lane()) * TEAMS + warp() / 4;
  return index < run.pages ? load_word(args.table + u64(run.row) * args.columns + run.first + index) : 0;
}

// A team's buffers, which it fills and empties in turn, from run to run.
struct Ring {
  Shared& shared;
  const TensorMap& map;
  u32 team, stage, parity;
  bool fetches;  // this warp

  DEVICE void fetch(u32 turns_on, u32 page) const {
    const u32 laps = stage + turns_on >= DEPTH, into = stage + turns_on - laps * DEPTH;
    await_barrier(&shared.emptied[team][into], parity ^ laps ^ 1);
    if (elected()) {
      arrive_expecting(&shared.filled[team][into], PAGE_BYTES);
      copy_box(&shared.pages[team][into], map, 0, page, &shared.filled[team][into], evict_first());
    }
    __syncwarp();
  }

  DEVICE void start(const Run& run, u32 pages) const {
    if (!fetches) return;
#pragma unroll
    for (u32 turn = 0; turn < AHEAD; ++turn)
      if (turn * TEAMS + team < run.pages) fetch(turn, __shfl_sync(ALL_LANES, pages, turn));
  }

  // Not by a named barrier: reads may still be queued behind a store, and TMA would not wait for them.
  DEVICE void advance() {
    __syncwarp();
    if (elected()) arrive(&shared.emptied[team][stage]);
    if (++stage == DEPTH) stage = 0, parity ^= 1;
  }
};

// The lane's first key of a page; its second is 8 on. Neighbours lie four apart, and so in different banks.
DEVICE u32 own_key() { return warp() % 4 * 16 + lane() / 8 + lane() / 4 % 2 * 4; }

// Where in a buffer that key's first 16 channels and its scale lie.
struct Places {
  u32 channels, scale;
};

DEVICE Places own_places() {
  const u32 key = own_key();
  Places places = {key * KEY_BYTES + 16 * (lane() % 4 ^ key % 8), PAGE * KEY_BYTES + (4 * key ^ key / 32 * 16)};
  pin(places.channels), pin(places.scale);
  return places;
}

DEVICE Keys read_keys(const u8* page, Places places) {
  Keys keys;
#pragma unroll
  for (u32 n = 0; n < 2; ++n) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half)
      keys.channels[n][half] =
          *reinterpret_cast<const Quad*>(page + (places.channels ^ 64 * half) + 8 * n * KEY_BYTES);
    keys.scales[n] = *reinterpret_cast<const u32*>(page + places.scale + 32 * n);
  }
  return keys;
}

// A lane's part of the scores of its two keys, which lack a factor of |scale| / 2.
struct Partial {
  float sums[2];
  u32 scale;  // of the key that it will record
};

// relu(dot scale) = (dot sign(scale) + |dot|) |scale| / 2, which is one instruction for each dot, and exact.
DEVICE Partial weigh(const float (&dots)[32], const Pair (&weights)[8], const u32 (&scales)[2]) {
  Partial partial = {{}, lane() % 2 ? scales[1] : scales[0]};
#pragma unroll
  for (u32 key = 0; key < 2; ++key) {
    const float sign = __uint_as_float(scales[key] & 0x80000000 | 0x3f800000);
    float even = 0, odd = 0;
#pragma unroll
    for (u32 n = 0; n < 8; ++n) {
      const float* pair = dots + 4 * n + 2 * key;
      even = fmaf(weights[n].x, fmaf(pair[0], sign, fabsf(pair[0])), even);
      odd = fmaf(weights[n].y, fmaf(pair[1], sign, fabsf(pair[1])), odd);
    }
    partial.sums[key] = even + odd;
  }
  return partial;
}

DEVICE void record(Shared& shared, Scored row, u32 token, u32 length, const Partial& partial) {
  // Adding 0 makes -0 tie with 0.
  const float score = fmaf(sum_over_heads(partial.sums), 0.5f * fabsf(__uint_as_float(partial.scale)), 0);
  const u32 grade = token < length ? fine_grade(score) >> GRADE_SHIFT : 0;
  if (lane() % 4 < 2) row.scores[token] = score, row.grades[token] = grade, atomicAdd(&shared.counts[grade], 1);
  __syncwarp();
}

// `pages` is from load_pages, and the first AHEAD of them are on their way. While the tensor cores work on one
// page, the team records the page before, and fetches another in its place.
DEVICE void score_run(Shared& shared, const Arguments& args, const Run& run, Scored row, Ring& ring,
                      u32 pages) {
  if (ring.team >= run.pages) return;
  Pair weights[8];
#pragma unroll
  for (u32 n = 0; n < 8; ++n)
    weights[n] = *reinterpret_cast<const Pair*>(&shared.queries.weights[8 * n + lane() % 4 * 2]);
  const Places places = own_places();
  const u32 turns = divide_up(run.pages - ring.team, TEAMS);
  u32 later_pages = load_pages(args, run, 32);
  u32 token = (run.first + ring.team - TEAMS) * PAGE + own_key() + lane() % 2 * 8;  // of `partial`
  Partial partial = {};
#pragma unroll 1
  for (u32 turn = 0; turn < turns; ++turn, token += TEAMS * PAGE, ring.advance()) {
    await_barrier(&shared.filled[ring.team][ring.stage], ring.parity);
    const Keys keys = read_keys(shared.pages[ring.team][ring.stage].bytes, places);
    float dots[32] = {};
    multiply(shared.queries, keys, dots, [&] {
      if (turn > 0) record(shared, row, token, run.length, partial);
      const u32 refill = turn + AHEAD;
      if (refill >= turns || !ring.fetches) return;
      if (refill % 32 == 0) pages = later_pages, later_pages = load_pages(args, run, refill + 32);
      ring.fetch(AHEAD, __shfl_sync(ALL_LANES, pages, refill % 32));
    });
    partial = weigh(dots, weights, keys.scales);
  }
  record(shared, row, token, run.length, partial);
}

// Adds the block's counts to the row's, and says whether those are now complete.
DEVICE bool finishes_last(Shared& shared, const Run& run, u32* counts) {
  u32 own[OWN_GRADES];
#pragma unroll
  for (u32 i = 0; i < OWN_GRADES; ++i) own[i] = shared.counts[i * THREADS + threadIdx.x];
#pragma unroll
  for (u32 i = 0; i < OWN_GRADES; ++i) {
    const u32 grade = i * THREADS + threadIdx.x;
    shared.counts[grade] = 0;
    if (own[i] && grade) atomicAdd(counts + grade, own[i]);
  }
  __syncthreads();
  if (threadIdx.x == CLERK)
    shared.last = add_in_order(counts, run.pages) + run.pages == divide_up(run.length, PAGE);
  __syncthreads();
  return uniform(shared.last);
}

DEVICE void finish_run(Shared& shared, const Arguments& args, const Scratch& scratch, const Run& run) {
  __syncthreads();
  u32* counts = run.whole() ? shared.counts : scratch.counts + run.slot * GRADES;
  if (run.whole() || finishes_last(shared, run, scratch.counts + run.slot * GRADES))
    choose(shared.ranking, counts, shared.counts, scratch_row(args, scratch, run), run.length,
           args.table + u64(run.row) * args.columns, args.chosen + u64(run.row) * TOP_K);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    top_k_spread(const __grid_constant__ Arguments args, const __grid_constant__ TensorMap map,
                 const __grid_constant__ Scratch scratch) {
  Shared& shared = shared_memory<Shared>();
#pragma unroll
  for (u32 i = 0; i < OWN_GRADES; ++i) shared.counts[i * THREADS + threadIdx.x] = 0;
  if (threadIdx.x == CLERK) {
    prefetch_map(map);
#pragma unroll
    for (u32 i = 0; i < TEAMS * DEPTH; ++i)
      init_barrier(&shared.filled[i / DEPTH][i % DEPTH], 1), init_barrier(&shared.emptied[i / DEPTH][i % DEPTH], 4);
    publish_barriers();
  }
  // Which part of the table a block needs is not known until the lengths arrive, so each asks for some.
  const u64 entry = 32 * (u64(lane()) * gridDim.x + blockIdx.x);
  if (warp() == WARPS - 2 && entry < u64(args.batch) * args.columns) prefetch(args.table + entry);

  Stretch stretch = find_stretch(args, shared.ranking.totals[0], shared.cursor);
  Ring ring = {shared, map, uniform(warp() / 4), 0, 0, uniform(warp() % 4) == uniform(warp() / 4)};
  Run run = stretch.next_run(args), scored = {};
  u32 pages = load_pages(args, run, 0);
  // A run's first pages are fetched while the run before it is finished.
#pragma unroll 1
  for (;;) {
    Queries queries = {};
    if (run.pages) queries = load_queries(args, run.row), ring.start(run, pages);
    if (scored.pages) finish_run(shared, args, scratch, scored);
    __syncwarp();
    if (!run.pages) return;

    if (!run.whole() && threadIdx.x < GRADES / 32)
      prefetch(scratch.counts + run.slot * GRADES + 32 * threadIdx.x);
    if (threadIdx.x < MOVERS) share_queries(shared.queries, queries);
    __syncthreads();
    const Run next = stretch.next_run(args);
    const u32 next_pages = load_pages(args, next, 0);
    score_run(shared, args, run, scratch_row(args, scratch, run), ring, pages);
    scored = run, run = next, pages = next_pages;
  }
}
