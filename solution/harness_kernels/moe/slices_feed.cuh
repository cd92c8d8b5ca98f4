// The warp that draws tickets, and fetches weights and tokens for the others.
#pragma once
#include "slices_layout.cuh"

// Passes by which a block's Down slice follows the Up tickets. With more it would wait less for `inner`, but the
// blocks would end further apart.
constexpr u32 LAG = 1;

struct Feeder {
  Shared& shared;
  const Call& call;
  const Weights& weights;
  const bf16* inner;
  // A short run gains by leaving the rest of L2 alone. Over a long one, memory is 3% slower that way.
  const u64 policy = shared.plan.pass_count <= 6 ? evict_first() : evict_normal();
  Turns turns = {};
  u32 written_passes = 0;  // known to be whole in `inner`

  template <class Product> DEVICE void fetch_stage(u32 expert, u32 slice, u32 block) {
    shared.stage_ring.await_empty(turns.stage);
    if (elected()) {
      u8* stage = shared.stages[turns.stage.slot];
      u64& full = shared.stage_ring.full[turns.stage.slot];
      if constexpr (Product::FIRST) {
        const u32 row = expert * 2 * INTERMEDIATE + slice * Up::ROWS;
        arrive_expecting(&full, STAGE_BYTES);
        copy_box(stage, weights.w1, row, block, &full, policy);
        copy_box(stage + STAGE_BYTES / 2, weights.w1, row + INTERMEDIATE, block, &full, policy);
      } else {
        arrive_expecting(&full, Down::ROWS * Down::STAGE_BLOCKS * BLOCK);
        copy_box(stage, weights.w2, expert * HIDDEN + slice * Down::ROWS, block, &full, policy);
      }
    }
    turns.stage.advance();
  }

  // The scale that belongs at this lane's place in Batch::weight_scales.
  template <class Product> DEVICE const float* weight_scale(u32 expert, u32 slice, u32 first_block) const {
    const u32 owner = lane() / 4, eighth = lane() % 4;
    const u32 block = min(first_block + owner % Product::STAGE_BLOCKS, Product::BLOCKS - 1);
    if constexpr (Product::FIRST) {
      const u32 rows = (2 * expert + eighth / 2) * INNER_BLOCKS + slice * Up::ROWS / BLOCK;
      return call.w1_scale + rows * HIDDEN_BLOCKS + block;
    } else {
      const u32 row = min(slice * Down::ROWS + owner / 4 * 32 + eighth * 8, HIDDEN - 1);
      return call.w2_scale + (expert * HIDDEN_BLOCKS + row / BLOCK) * INNER_BLOCKS + block;
    }
  }

  // Lane i knows the `row` of the pass's pair i: a token of x, or a pair of `inner`.
  template <class Product> DEVICE void fetch_batch(u32 row, u32 first, u32 end, u32 block, const float* scale) {
    const u32 start = block / Product::STAGE_BLOCKS * BATCH_ROW_BYTES + 16 * lane();
    const u8* values = (Product::FIRST ? call.x : reinterpret_cast<const u8*>(inner)) + start;
    const u8* sources[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) sources[i] = values + __shfl_sync(ALL_LANES, row, first + i) * Product::ROW_BYTES;
    const u32 token = __shfl_sync(ALL_LANES, row, first + lane() % BATCH);

    shared.batch_ring.await_empty(turns.batch);
    Batch& batch = shared.batches[turns.batch.slot];
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i)
#pragma unroll
      for (u32 at = 0; at < BATCH_ROW_BYTES; at += 512)
        if (first + i < end && (Product::ROW_BYTES % BATCH_ROW_BYTES == 0 || start + at < Product::ROW_BYTES))
          copy_16_bytes(&batch.values[i][at + 16 * lane()], sources[i] + at);
#pragma unroll
    for (u32 half = 0; half < 2; ++half)
      if (const u32 at = 4 * half + lane() / BATCH; Product::FIRST && block + at < HIDDEN_BLOCKS)
        copy_float(&batch.value_scales[at][lane() % BATCH], call.x_scale + ((block + at) * call.tokens + token));
    copy_float(&batch.weight_scales[0][0] + lane(), scale);
    arrive_after_copies(&shared.batch_ring.full[turns.batch.slot]);
    turns.batch.advance();
  }

  // All of the pass's Up tickets have been drawn, so by blocks that are running.
  DEVICE void await_inner(u32 pass) {
    while (written_passes <= pass) {
      const u32 probed = written_passes + lane();
      const bool whole = probed < shared.plan.pass_count &&
                         load_acquire(call.counters + WRITTEN + probed) == Up::SLICES * INNER_WRITERS;
      written_passes += __clz(__brev(__ballot_sync(ALL_LANES, !whole)));
      __syncwarp();
    }
  }

  DEVICE void post(Task task) {
    shared.task_ring.await_empty(turns.task);
    if (lane() == 0) shared.tasks[turns.task.slot] = task;
    arrive_as_warp(shared.task_ring.full[turns.task.slot]);
    turns.task.advance();
  }

  template <class Product> DEVICE void fetch_pass(u32 number, u32 slice) {
    post({Product::FIRST ? Kind::up : Kind::down, u16(number), slice});
    const Pass pass = shared.plan.passes[number];
    const u32 pair = pass.first_pair + min(lane(), pass.pairs - 1u);
    const u32 row = Product::FIRST ? shared.plan.tokens[pair] : pair;
#pragma unroll 1
    for (u32 block = 0; block < Product::BLOCKS; block += Product::STAGE_BLOCKS) {
      fetch_stage<Product>(pass.expert, slice, block);
      if constexpr (!Product::FIRST) await_inner(number);
      const float* scale = weight_scale<Product>(pass.expert, slice, block);
#pragma unroll 1
      for (u32 done = 0; done < pass.pairs; done += BATCH) fetch_batch<Product>(row, done, pass.pairs, block, scale);
    }
  }

  // A block keeps a Down slice through all passes, and between them takes Up tickets, so faster blocks take
  // more. It draws one only when all else is on its way, so that it holds no work that an idle block could do.
  DEVICE void run(u32 ticket, u32 slice) {
    const u32 passes = shared.plan.pass_count, tickets = passes * Up::SLICES;
    do {
      const bool owner = slice < Down::SLICES;
      for (u32 pass = 0, more = true; more;) {
        more = ticket < tickets;
        if (more) fetch_pass<Up>(ticket / Up::SLICES, ticket % Up::SLICES);
        for (; owner && pass < passes && (!more || pass + LAG <= ticket / Up::SLICES); ++pass)
          fetch_pass<Down>(pass, slice);
        if (more) ticket = uniform(draw(call.counters + UP_TICKETS));
      }
      if (owner) post({Kind::store, 0, slice});
    } while ((slice = uniform(draw(call.counters + DOWN_TICKETS))) < Down::SLICES);
    post({Kind::stop});

    // The last block to leave has no one left to count for.
    if (uniform(draw(call.counters + LEFT)) == gridDim.x - 1)
      for (u32 i = lane(); i < WRITTEN + passes; i += 32) call.counters[i] = 0;
    await_copies();
  }
};
