// Stands in for the DSA kernels' ptx.cuh, so that they run unchanged on a CPU, one cluster at a time.
//
// Every thread of a cluster is a fibre. Asynchronous copies and stores take effect only when they are
// awaited, shared memory starts as NaN, and warps take turns in a seeded random order, so a missing wait
// gives a wrong result.
#define DSA_PTX
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <utility>
#include <vector>

static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#include "types.cuh"

using std::max, std::min;
using Deferred = std::vector<std::function<void()>>;

struct Gathering {
  u32 arrived = 0, round = 0;
};
struct Offer {
  Quad a;
  u32 b[2];
  const void* address;
};
struct Warp {
  Gathering meeting;
  Offer offers[2][32];
};
struct Barrier {
  u32 expected, missing, phase = 0, bytes = 0;
  Deferred pending = {};
};
struct Block {
  alignas(1024) u8 shared[227 * 1024];
  Gathering meetings[16];
  u32 alive;
};
struct Fibre {
  jmp_buf place;
  bool started, done;
  u32 exchanges, cluster_arrivals;
  Deferred copies;
};

static u32 current;  // thread of the cluster
static std::vector<Fibre> fibres;
static std::vector<Warp> warps;
static std::vector<Block> blocks;
static std::map<const u64*, Barrier> barriers;
static Gathering whole_cluster;
static jmp_buf scheduler;
static u64 progress;
static const char* fault;
static std::function<void()> kernel_body;

inline Block& own_block() { return blocks[current / blockDim.x]; }
inline u32 own_lane() { return current % 32; }

inline void yield() {
  if (!_setjmp(fibres[current].place)) _longjmp(scheduler, 1);
}

inline void join(Gathering& meeting, u32 count) {
  ++progress;
  if (++meeting.arrived == count) meeting = {0, meeting.round + 1};
}

inline void meet(Gathering& meeting, u32 count) {
  const u32 round = meeting.round;
  join(meeting, count);
  while (meeting.round == round) yield();
}

// What every lane of the warp passed to this call.
inline const Offer* exchange(Offer offer) {
  Warp& warp = warps[current / 32];
  Offer* offers = warp.offers[fibres[current].exchanges++ % 2];
  offers[own_lane()] = offer;
  meet(warp.meeting, 32);
  return offers;
}

// What went wrong, or null.
inline const char* run_grid(u32 grid, u32 cluster, u32 threads, u32 seed, std::function<void()> body) {
  constexpr size_t STACK = 1 << 15;
  const std::unique_ptr<char[]> stacks(new char[cluster * threads * STACK]);
  std::mt19937 random(seed);
  kernel_body = body, gridDim.x = grid, blockDim.x = threads, fault = nullptr;
  blocks.resize(cluster);
  static u32 first_block, alive, idle_turns;
  for (first_block = 0; first_block < grid; first_block += cluster) {
    for (Block& block : blocks) memset(block.shared, 0xff, sizeof block.shared), block.alive = threads;
    fibres.assign(cluster * threads, {}), warps.assign(cluster * threads / 32, {});
    barriers.clear(), whole_cluster = {};
    for (alive = fibres.size(), idle_turns = 0; alive > 0;) {
      const u64 before = progress;
      const u32 first = random() % warps.size() * 32;
      for (current = first; current < first + 32; ++current) {
        Fibre& fibre = fibres[current];
        threadIdx.x = current % threads, blockIdx.x = first_block + current / threads;
        if (fibre.done || _setjmp(scheduler)) continue;
        if (fibre.started) _longjmp(fibre.place, 1);
        fibre.started = true;
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {&stacks[current * STACK], 0, STACK};
        makecontext(
            &context,
            [] {
              kernel_body();
              fibres[current].done = true, --own_block().alive, --alive, ++progress;
              _longjmp(scheduler, 1);
            },
            0);
        setcontext(&context);
      }
      idle_turns = progress == before ? idle_turns + 1 : 0;
      if (idle_turns > 50 * warps.size()) fault = "deadlock";
      if (fault) return fault;
    }
    for (auto& [_, barrier] : barriers)
      if (barrier.bytes || (barrier.expected == 1 && !barrier.pending.empty()))
        return "a block ended with bytes on their way to it";
  }
  return nullptr;
}

// CUDA's built-in functions

template <class To, class From>
To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(u32 x) { return bits_as<float>(x); }
inline u32 __float_as_uint(float x) { return bits_as<u32>(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline u32 __popc(u32 x) { return __builtin_popcount(x); }
inline u32 __ffs(u32 x) { return __builtin_ffs(x); }
inline u32 atomicAdd(u32* address, u32 x) { return std::exchange(*address, *address + x); }
inline void __syncthreads() { meet(own_block().meetings[0], blockDim.x); }
inline void __syncwarp() { exchange({}); }
template <class T>
T __shfl_sync(u32, T x, u32 lane) {
  return bits_as<T>(exchange({{bits_as<u32>(x)}})[lane].a.word[0]);
}
template <class T>
T __shfl_xor_sync(u32 mask, T x, u32 bits) {
  return __shfl_sync(mask, x, own_lane() ^ bits);
}
template <class T>
T __shfl_up_sync(u32 mask, T x, u32 reach) {
  return __shfl_sync(mask, x, own_lane() >= reach ? own_lane() - reach : own_lane());
}
template <class Combine>
u32 reduce(u32 x, Combine combine) {
  const Offer* offers = exchange({{x}});
  x = offers[0].a.word[0];
  for (u32 lane = 1; lane < 32; ++lane) x = combine(x, offers[lane].a.word[0]);
  return x;
}
inline u32 __reduce_add_sync(u32, u32 x) { return reduce(x, std::plus<u32>()); }
inline u32 __reduce_max_sync(u32, u32 x) {
  return reduce(x, [](u32 a, u32 b) { return max(a, b); });
}
inline u32 __reduce_min_sync(u32 mask, u32 x) { return ~__reduce_max_sync(mask, ~x); }
inline u32 __ballot_sync(u32 mask, bool x) { return __reduce_add_sync(mask, u32(x) << own_lane()); }

// Numbers

inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_inverse(float x) { return 1 / x; }

inline u32 to_bf16(float x) {
  const u32 bits = bits_as<u32>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline u32 pack_bf16(float x, float y) { return to_bf16(x) | to_bf16(y) << 16; }
inline float from_bf16(u16 bits) { return bits_as<float>(u32(bits) << 16); }
inline float from_f16(u16 bits) { return float(bits_as<_Float16>(bits)); }
inline u32 scale_bf16(u32 pair, float factor) {
  return pack_bf16(from_bf16(pair) * factor, from_bf16(pair >> 16) * factor);
}
inline u32 pack_f16(float x, float y) {
  return bits_as<u16>(_Float16(x)) | u32(bits_as<u16>(_Float16(y))) << 16;
}
inline Pair unpack_f16(u32 word) { return {from_f16(word), from_f16(word >> 16)}; }

inline u32 e4m3_to_f16(u8 byte) {
  const float x = (byte & 0x7f) == 0x7f ? NAN : 256 * from_f16((byte & 0x80) << 8 | (byte & 0x7f) << 7);
  return bits_as<u16>(_Float16(x));
}
inline void widen_e4m3(u32 word, u32& first, u32& second) {
  first = e4m3_to_f16(word) | e4m3_to_f16(word >> 8) << 16;
  second = e4m3_to_f16(word >> 16) | e4m3_to_f16(word >> 24) << 16;
}

// Memory

template <class Layout>
Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(own_block().shared);
}
inline u32 load_word(const void* address) { return *static_cast<const u32*>(address); }
inline Quad load_quad(const void* address) { return *static_cast<const Quad*>(address); }
inline void store_if(bool wanted, i32* address, i32 value) {
  if (wanted) *address = value;
}

inline void start_copy(void* target, const void* source, bool live = true) {
  memset(target, 0xff, 16);
  fibres[current].copies.push_back([=] { *static_cast<Quad*>(target) = live ? load_quad(source) : Quad{}; });
}
inline void await_copies() {
  for (auto& copy : std::exchange(fibres[current].copies, {})) copy();
}
inline void arrive_after_copies(u64* barrier) {
  Barrier& counter = barriers.at(barrier);
  counter.pending.push_back([copies = std::exchange(fibres[current].copies, {}), &counter] {
    for (auto& copy : copies) copy();
    --counter.missing;
  });
}

inline void fence_async() {}

inline Quad move_blocks(const void* address, Quad words, bool transposed, bool store) {
  const Offer* offers = exchange({{}, {}, address});
  for (u32 block = 0; block < 4; ++block)
    for (u32 n = 0; n < 2; ++n) {
      u32 row = own_lane() / 4, column = own_lane() % 4 * 2 + n;
      if (transposed) std::swap(row, column);
      u16& element = ((u16*)offers[8 * block + row].address)[column];
      if (store) element = words.word[block] >> 16 * n;
      else words.word[block] |= u32(element) << 16 * n;
    }
  __syncwarp();
  return words;
}
inline Quad load_blocks(const void* row) { return move_blocks(row, {}, false, false); }
inline Quad load_blocks_transposed(const void* row) { return move_blocks(row, {}, true, false); }
inline void store_blocks(void* row, Quad words) { move_blocks(row, words, false, true); }

// Barriers and clusters

inline void init_barrier(u64* barrier, u32 arrivals) { barriers[barrier] = {arrivals, arrivals}; }
inline void publish_barriers() {}
inline void settle(Barrier& barrier) {
  if (barrier.missing == 0 && barrier.bytes == 0) barrier.missing = barrier.expected, ++barrier.phase;
}
inline void arrive_expecting(u64* address, u32 bytes) {
  Barrier& barrier = barriers.at(address);
  barrier.bytes += bytes, --barrier.missing, ++progress;
  settle(barrier);
}
inline void await_barrier(u64* address, u32 parity) {
  for (Barrier& barrier = barriers.at(address); barrier.phase % 2 == parity; yield())
    for (auto& work : std::exchange(barrier.pending, {})) work(), settle(barrier), ++progress;
}

inline void pass_meeting(u32 id, u32 threads) { __syncwarp(), join(own_block().meetings[id], threads); }
inline void await_meeting(u32 id, u32 threads) { meet(own_block().meetings[id], threads); }
template <int COUNT>
void shrink_registers() {}
template <int COUNT>
void grow_registers() {}

// As under compute-sanitizer's racecheck, which is stricter than a GPU: all threads must wait, too.
inline void arrive_in_cluster() { ++fibres[current].cluster_arrivals; }
inline void release_to_cluster() { arrive_in_cluster(); }
inline void await_cluster() {
  if (std::exchange(fibres[current].cluster_arrivals, 0) != 1) fault = "a wait needs one arrival before it";
  meet(whole_cluster, fibres.size());
}

template <class T>
void send(u32 rank, T* target, T value, u64* barrier) {
  const auto distance = blocks[rank].shared - own_block().shared;
  const auto found = barriers.find(barrier + distance / sizeof(u64));
  if (found == barriers.end() || !blocks[rank].alive) fault = "a store to a block that is not ready", yield();
  u8* there = reinterpret_cast<u8*>(target) + distance;
  memset(there, 0xff, sizeof value);
  Barrier& counter = found->second;
  counter.pending.push_back(
      [=, &counter] { memcpy(there, &value, sizeof value), counter.bytes -= sizeof value; });
}

// Products

// Channel k of row g + 8 half of the first operand.
inline u16 of_first(const Offer* offers, u32 half, u32 k) {
  return offers[own_lane() / 4 * 4 + k % 8 / 2].a.word[k / 8 * 2 + half] >> k % 2 * 16;
}

inline void mma(float* sum, Quad a, u32 b0, u32 b1, float (*widen)(u16)) {
  const Offer* offers = exchange({a, {b0, b1}});
  for (u32 i = 0; i < 4; ++i)
    for (u32 k = 0; k < 16; ++k) {
      const u16 b = offers[(own_lane() % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8] >> k % 2 * 16;
      sum[i] += widen(of_first(offers, i / 2, k)) * widen(b);
    }
}
inline void mma_bf16(float* sum, Quad a, u32 b0, u32 b1) { mma(sum, a, b0, b1, from_bf16); }
inline void mma_f16(float* sum, Quad a, u32 b0, u32 b1) { mma(sum, a, b0, b1, from_f16); }

inline void begin_wgmma() {}
inline void await_wgmma() {}
template <class T>
void pin(T&) {}

inline void wgmma_f16(float* sum, Quad a, const void* b) {
  const Offer* offers = exchange({a});
  for (u32 i = 0; i < 32; ++i)
    for (u32 k = 0; k < 16; ++k) {
      const u64 address = u64(b) + (i / 4 * 8 + own_lane() % 4 * 2 + i % 2) * 128 + 2 * k;
      sum[i] += from_f16(of_first(offers, i % 4 / 2, k)) *
                from_f16(*(const u16*)(address ^ (address >> 7 & 7) << 4));
    }
}
