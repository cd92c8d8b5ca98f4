// Sparse attention of one token by one cluster of blocks.
//
//     x = scale (q_nope . ckv + q_pe . kpe)      over the token's valid indices, in base 2
//     output = softmax(x) ckv;   lse = log2(sum(exp2(x)))
//
// The 16 heads are the rows of every product. The 2048 indices form tiles of 32, dealt to the blocks in turn.
// In a block, four warps turn a tile's keys into weights, and eight sum the keys by weight. Those eight also
// fetch them, unless the block has four more warps for that, which is faster over many tiles.
// Each block that holds a valid index sends its result to the others, and each merges a share of the columns.
// If only one does, it writes the output alone.
#include "fetch.cuh"
#include "merge.cuh"
#include "score.cuh"

DEVICE void sum_keys(Shared& shared, const Arguments& args) {
  bar_sync(ROW_KNOWN, THREADS);
  auto [ahead, senders] = deal(shared);
  const bool alone = (senders & (senders - 1)) == 0;
  await_cluster();
  if (alone && max(senders, 1u) != 1u << rank()) return;
  if (!alone && threadIdx.x == 0) {
    arrive_expecting(&shared.got_notes, __popc(senders) * own_strips() * sizeof shared.notes[0][0]);
    arrive_expecting(&shared.got_parts, __popc(senders) * own_strips() * sizeof shared.parts[0][0]);
  }
  __syncwarp();

  Sums sums = {{}, {}, {NO_SCORE, NO_SCORE}, 0};
#pragma unroll 1
  for (u32 turn = 0; ahead; ++turn, ahead >>= CLUSTER) {
    const u32 stage = turn % STAGES;
    await_barrier(&shared.filled[stage], turn / STAGES % 2);
    Quad values[2][4];  // read while the tile is scored
#pragma unroll
    for (u32 i = 0; i < 8; ++i)
      values[i / 4][i % 4] = load_blocks_transposed(shared.keys[stage][i / 4 * 16 + lane() % 16] +
                                                    128 * warp() + i % 4 * 32 + lane() / 16 * 16);
    bar_sync(WEIGHED + stage, WORKERS);
    if (ahead & 1) accumulate(shared, stage, sums, values);
    if constexpr (SUMMERS_FETCH) {  // Every warp is done with the stage before this one.
      if (turn > 0 && goes_on(ahead, STAGES - 1)) fetch_turn(shared, args, turn + STAGES - 1);
    } else if (goes_on(ahead, STAGES)) {  // TMA waits for no read, but accumulate has had these values.
      bar_arrive(SUMMED + stage, SUMMERS + FETCHERS);
    }
  }
  if (alone) {
    write_alone(shared, args, sums, !senders);
    return;
  }
  if (senders >> rank() & 1) send_part(shared, sums);
  merge(shared, args, senders);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    sparse_attention(const __grid_constant__ Arguments args) {
  Shared& shared = shared_memory<Shared>();
  const u32* indices = args.indices + u64(token()) * TOP_K;
  u32 first[STAGES];
  const auto begin = [&](bool fetches) {
#pragma unroll
    for (u32 stage = 0; stage < STAGES; ++stage)
      if (fetches) first[stage] = load_word(indices + (rank() * TILE + lane()) + stage * CLUSTER * TILE);
    arrive_in_cluster();
    bar_sync(BARRIERS_READY, THREADS);
  };
  if (threadIdx.x < SUMMERS) {
    begin(SUMMERS_FETCH);
    shrink_registers<SUMMERS_FETCH ? 136 : 120>();
    if (SUMMERS_FETCH) fetch_first_tiles(shared, args, first);
    sum_keys(shared, args);
  } else if (!SUMMERS_FETCH && threadIdx.x >= WORKERS) {
    begin(true);
    shrink_registers<40>();
    fetch_first_tiles(shared, args, first);
    fetch_later_tiles(shared, args);
  } else {
    // Before any load, since setting a barrier up waits for the thread's loads.
    if (threadIdx.x == SUMMERS) {
#pragma unroll
      for (u64& barrier : shared.filled) init_barrier(&barrier, FETCHERS);
      init_barrier(&shared.got_notes, 1), init_barrier(&shared.got_parts, 1);
      publish_barriers();
    }
    __syncwarp();
    arrive_in_cluster();
    bar_arrive(BARRIERS_READY, THREADS);
    Quad row[4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) row[i] = load_quad(indices + 4 * (threadIdx.x % SCORERS) + 4 * i * SCORERS);
    fetch_queries(shared, args);
    score(shared, args, row);
  }
}
