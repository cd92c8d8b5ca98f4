// Stands in for the DSA kernels' ptx.cuh.
#define DSA_PTX
#include "types.cuh"

inline u32 scale_bf16(u32 word, float factor) {
  const Pair pair = unpack<bf16>(word);
  return pack<bf16>(pair.x * factor, pair.y * factor);
}

inline u32 load_word(const void* address) { return *static_cast<const u32*>(address); }
inline Quad load_quad(const void* address) { return *static_cast<const Quad*>(address); }
inline void store_if(bool wanted, i32* address, i32 value) {
  if (wanted) *address = value;
}

inline u32 add_in_order(u32* counter, u32 amount) { return atomicAdd(counter, amount); }
inline u32 atomicExch(u32* address, u32 x) { return std::exchange(*address, x); }

inline u32 __viaddmin_s16x2_relu(u32 a, u32 b, u32 most) {
  const auto half = [&](u32 at) {
    return u32(std::clamp<int>(short((a >> at) + (b >> at)), 0, short(most >> at))) << at;
  };
  return half(0) | half(16);
}

inline void start_copy_with(u64, void* target, const void* source, bool live) {
  start_copy(target, source, live);
}

template <bool STREAMING> void copy_bytes(void* target, const void* source, u32 bytes, u64* filled) {
  if ((Place(target).offset | u64(source) | bytes) % 16) fault = "a bulk copy is not aligned";
  Barrier& barrier = barrier_at(filled);
  barrier.bytes += bytes;
  memset(target, 0xff, bytes);
  defer(barrier, [=, &barrier] { memcpy(target, source, bytes), barrier.bytes -= bytes; });
}

inline void publish_barriers() {}
// As under compute-sanitizer's racecheck, which is stricter than a GPU: all threads must wait, too.
inline void arrive_in_cluster() { ++own_fibre->cluster_arrivals; }
inline void release_to_cluster() { arrive_in_cluster(); }
inline void await_cluster() {
  if (std::exchange(own_fibre->cluster_arrivals, 0) != 1) fault = "a wait needs one arrival before it";
  meet(whole_cluster, fibres.size());
}

inline void await_sent(u64* barrier, u32 parity) { await_barrier(barrier, parity); }
template <class T> void send(u32 rank, T* target, T value, u64* barrier) {
  const auto found = barriers.find(blocks[rank].shared + Place(barrier).offset);
  if (found == barriers.end() || !blocks[rank].alive) fault = "a store to a block that is not ready", yield();
  u8* there = blocks[rank].shared + Place(target).offset;
  memset(there, 0xff, sizeof value);
  defer(found->second, [=, &bytes = found->second.bytes] {
    memcpy(there, &value, sizeof value), bytes -= sizeof value;
  });
}

inline u32 describe(const void* rows) { return Place(rows).offset >> 4; }
template <bool ADD> void wgmma_f16(float* sum, Quad a, u32 b) {
  wgmma<f16>(sum, 64, a, 64ull << 32 | b, ADD, false);
}
