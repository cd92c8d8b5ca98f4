// Gated DeltaNet prefill in one launch and without scratch memory.
//
// A block takes up to 64 rows of one head's state through one sequence. Eight warps fetch and prepare
// chunks of 32 tokens ahead of the four that scan them. With WHOLE_HEAD it takes all 128 rows, and four
// warps feed eight: each step is slower, but the tensor cores idle less. Blocks never wait for each other.
#include "prefill_feed.cuh"
#include "prefill_scan.cuh"

// The sequence with `rank` longer ones before it. The longest decides when the launch ends, so it must
// not queue behind short ones.
DEVICE int sequence_by_length(const Arguments& args, int rank, int thread) {
  const u32 lengths = stage_at(STAGES - 1).tiles, found = lengths + 4 * THREADS;
  const u32 own = thread < args.sequences ? Offsets(args, thread).span(args.tokens).length : 0;
  store_word(lengths + 4 * thread, own);
  __syncthreads();
  if (thread < args.sequences) {
    int ahead = 0;
#pragma unroll 1
    for (int other = 0; other < args.sequences; other += 4) {
      const Quad four = load_quad(lengths + 4 * other);
#pragma unroll
      for (int i = 0; i < 4; ++i) ahead += four.word[i] + (other + i < thread) > own;
    }
    if (ahead == rank) store_word(found, thread);
  }
  __syncthreads();
  const u32 sequence = load_word(found);
  fence_async();
  __syncthreads();
  return sequence;
}

// Calls a head's first tokens into the L2 cache while cu_seqlens, which says whose they are, is on its way.
DEVICE void prefetch_tokens(const Arguments& args, u32 head, u32 block, u32 warp, u32 lane) {
  const u32 token = block + lane * (args.sequences << args.split), half = warp % 2 * 64;
  const u32 key_head = head / (VALUE_HEADS / KEY_HEADS);
  if (token >= u32(args.tokens)) return;
  if (warp < 2) {
    prefetch(args.k + token * K.outer + key_head * K.head + half);
    prefetch(args.q + token * Q.outer + key_head * Q.head + half);
    prefetch(args.v + token * V.outer + head * V.head + half);
  } else {
    if (warp == 2 && DECAY != Decay::none) prefetch(args.g + token * G.outer + head * G.head);
    if (warp == 3 && STRENGTH != Strength::one) prefetch(args.beta + token * BETA.outer + head * BETA.head);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gdn_prefill(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
  const u32 thread = threadIdx.x, lane = thread % 32, warp = __shfl_sync(ALL_LANES, thread / 32, 0);
  if (warp >= SCAN_WARPS && elected()) {
    init_barrier(stage_at(warp - SCAN_WARPS).fetched, 1);
    init_barrier(stage_at(warp - SCAN_WARPS).ready, 32);
    init_barrier(stage_at(warp - SCAN_WARPS).scanned, 32 * SCAN_WARPS);
  }
  __syncthreads();
  const u32 part = blockIdx.x & ((1 << args.split) - 1), whole = blockIdx.x >> args.split;
  const u32 rows = HEAD_SIZE >> args.split;
  Share share = {whole / VALUE_HEADS, whole % VALUE_HEADS, part * rows, rows};
  if (args.longest_first) share.sequence = sequence_by_length(args, share.sequence, thread);

  if (warp < SCAN_WARPS) {
    if (args.prefetch) prefetch_tokens(args, share.head, (share.sequence << args.split) + part, warp, lane);
    grow_registers<WHOLE_HEAD ? 176 : 200>();
    scan_chunks(args, share, warp, lane);
  } else {
    shrink_registers<152>();
    feed_chunks(args, maps, share, warp - SCAN_WARPS, lane);
  }
}
