// A scanning warp's rows of the state, to and from memory.
#pragma once
#include "products.cuh"

// The first of the lane's elements. In a narrow share, warps without rows only keep wgmma company.
struct Rows {
  u32 head, row, column;
  bool exist;
  DEVICE Rows(Share share, u32 warp, u32 lane)
      : head(share.head), row(share.first_row + WARP_ROWS * warp + lane / 4), column(lane % 4 * 2),
        exist(!SHORT || WARP_ROWS * warp < share.rows) {}
  template <class T> DEVICE T* in(T* states, Strides strides, i64 slot) const {
    return states + slot * strides.outer + head * strides.head + (row * HEAD_SIZE + column);
  }
};

// How far a fragment's element lies past the lane's first.
DEVICE constexpr int offset_of(int element) { return element / 2 % 2 * 8 * HEAD_SIZE + element / 4 * 8 + element % 2; }

template <class T> DEVICE void load_state(State& state, const T* source, bool exists = true) {
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i] = 0.0f;
  if (!exists) return;
#pragma unroll
  for (int i = 0; i < 64; i += FOLDED ? 4 : 2) {
    Pair pair;
    if constexpr (same<T, float>) pair = *reinterpret_cast<const Pair*>(source + offset_of(i));
    else pair = unpack<T>(*reinterpret_cast<const u32*>(source + offset_of(i)));
    state[i] = pair.x, state[i + 1] = pair.y;
  }
}

template <class T> DEVICE void store_state(T* target, const State& state) {
#pragma unroll
  for (int i = 0; i < 64; i += FOLDED ? 4 : 2) {
    const float x = total(state, i), y = total(state, i + 1);
    if constexpr (same<T, float>) *reinterpret_cast<Pair*>(target + offset_of(i)) = {x, y};
    else *reinterpret_cast<u32*>(target + offset_of(i)) = pack<T>(x, y);
  }
}

// The row of a pool that an entry stands for, or -1 if that is not among the pool's `count`.
template <bool INDEXED, class Slot> DEVICE i64 pool_row(const Slot* slots, i64 stride, i64 entry, i32 count) {
  if constexpr (INDEXED) entry = slots[entry * stride];
  return entry >= 0 && entry < count ? entry : -1;
}

DEVICE i64 read_slot(const Arguments& args, u32 sequence) {
  return pool_row<READ_INDEXED>(args.read_slots, READ_STRIDE, sequence, args.source_count);
}

DEVICE i64 write_slot(const Arguments& args, u32 sequence) {
  return pool_row<WRITE_INDEXED>(args.write_slots, WRITE_STRIDE, sequence, args.target_count);
}

DEVICE void read_source(const Arguments& args, State& state, Rows rows, i64 slot) {
  load_state(state, rows.in(args.source, SOURCE, slot), rows.exist && slot >= 0);
}

DEVICE void write_target(const Arguments& args, const State& state, Rows rows, i64 slot, bool is_empty) {
  if (!rows.exist || slot < 0) return;
  if (ZERO_EMPTY && is_empty) store_state(rows.in(args.target, TARGET, slot), State{});
  else store_state(rows.in(args.target, TARGET, slot), state);
}

DEVICE void write_checkpoint(const Arguments& args, const State& state, Rows rows, u32 sequence, int index) {
  const i64 entry = i64(args.checkpoint_starts[sequence * CHECKPOINT_START_STRIDE]) + index;
  if (!rows.exist || entry < 0 || entry >= args.checkpoint_entries) return;
  const i64 slot =
      pool_row<CHECKPOINT_INDEXED>(args.checkpoint_slots, CHECKPOINT_SLOT_STRIDE, entry, args.checkpoint_count);
  if (slot >= 0) store_state(rows.in(args.checkpoints, CHECKPOINTS, slot), state);
}
