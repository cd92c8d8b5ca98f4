// Joins the segments of a long sequence. A segment takes the state S to S M + N. Its response N is the state
// that it leaves when it starts from zero, and its transfer matrix M the one from the identity, without values.
#pragma once
#include "states.cuh"

constexpr Strides SUMMARIES = {HEADS * HEAD_SIZE * HEAD_SIZE, HEAD_SIZE * HEAD_SIZE};

DEVICE void set_identity(State& state, Rows rows) {
  u32 first = rows.row - rows.column;
  pin(first);  // Or the compiler keeps the whole matrix, from one item to the next.
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i] = int(first) == offset_of(i) % HEAD_SIZE - offset_of(i) / HEAD_SIZE;
}

// M is kept as the b operands of S M: by 16 rows, by 16 columns, by term, by lane. Most of S may outlast a
// segment, so both are two bf16 terms.
DEVICE Quad* transfer_at(const Arguments& args, u32 slot, u32 head, u32 lane) {
  return reinterpret_cast<Quad*>(args.summaries + slot * SUMMARIES.outer + head * SUMMARIES.head) + lane;
}

DEVICE void store_transfer(const Arguments& args, const State& state, Rows rows, u32 slot, u32 lane) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const Quad high = term_of<bf16>(state + 8 * j);
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      Quad blocks = term == 0 ? high : term_of<bf16>(state + 8 * j, high);
#pragma unroll
      for (int i = 0; i < 4; ++i) blocks.word[i] = transpose_block(blocks.word[i]);
      transfer_at(args, slot, rows.head, lane)[((rows.row / 16 * 8 + j) * 2 + term) * 32] = blocks;
    }
  }
}

// Slot `first` has the state after a sequence's first segment, and those after it each later segment's N and M.
DEVICE void join_segments(const Arguments& args, State& state, Rows rows, u32 first, u32 joins, u32 lane) {
  load_state(state, rows.in(args.summaries, SUMMARIES, first));
#pragma unroll 1
  for (u32 slot = first + 1; slot < first + 2 * joins; slot += 2) {
    Quad high[8], low[8];
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      high[step] = term_of<bf16>(state + 8 * step);
      low[step] = term_of<bf16>(state + 8 * step, high[step]);
    }
    load_state(state, rows.in(args.summaries, SUMMARIES, slot));
    const Quad* transfer = transfer_at(args, slot + 1, rows.head, lane);
#pragma unroll
    for (int step = 0; step < 8; ++step)
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const Quad terms[2] = {transfer[(step * 8 + j) * 64], transfer[(step * 8 + j) * 64 + 32]};
#pragma unroll
        for (int product = 0; product < 3; ++product)
#pragma unroll
          for (int n = 0; n < 2; ++n) {
            const Quad a = product == 1 ? low[step] : high[step], b = terms[product / 2];
            mma<bf16>(state + 8 * j + 4 * n, a, b.word[2 * n], b.word[2 * n + 1]);
          }
      }
  }
}
