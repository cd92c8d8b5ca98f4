// Stands in for prefill_ptx.cuh, so that the CUDA prefill kernels run unchanged on a CPU.
//
// Every thread of a block is a fibre. Asynchronous copies and products take effect only when they are
// awaited, shared memory starts as NaN, and warps take turns in a seeded random order, so a missing wait
// gives a wrong result. A block in which no thread can go on is reported as a deadlock.
#define PREFILL_PTX
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "prefill_types.cuh"

// What takes most of the time is optimised once for all builds, by compiling this file alone with EMULATOR_CORE.
#ifdef EMULATOR_CORE
#define HOT [[gnu::used]]
#define INSTANCE template
#else
#define HOT
#define INSTANCE extern template
#endif

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using Deferred = std::vector<std::function<void()>>;

struct Queue {
  Deferred open;
  std::deque<Deferred> groups;
  void commit() { groups.push_back(std::move(open)), open.clear(); }
  void drain(size_t pending) {
    for (; groups.size() > pending; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};

struct Fibre { jmp_buf place; bool started, done; const u32* watched; u32 seen, exchanges; Queue pieces, products, stores; };
struct Meeting { u32 arrived = 0, round = 0; };
struct Offer { Quad a; u32 b[2]; };
struct Warp { Meeting meeting; Offer offers[2][32]; };
struct Barrier { u32 expected, missing, phase = 0, bytes = 0, changes = 0; Deferred copies = {}; };

struct Index { u32 x, y; };
inline Index threadIdx, blockIdx;
inline unsigned char shared[1024 + 227 * 1024];
inline std::vector<Fibre> fibres;
inline std::vector<Warp> warps;
inline std::map<u32, Barrier> barriers;
inline std::vector<Meeting> meetings;
inline jmp_buf scheduler;
inline u64 progress;
inline std::function<void()> kernel_body;

inline void yield() {
  if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

// The fibre gets no turn until `word` changes.
inline void sleep_on(const u32& word) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.watched = &word, fibre.seen = word;
  yield();
  fibre.watched = nullptr;
}

inline void join(Meeting& meeting, u32 count) {
  ++progress;
  if (++meeting.arrived == count) meeting = {0, meeting.round + 1};
}

inline void meet(Meeting& meeting, u32 count) {
  const u32 round = meeting.round;
  join(meeting, count);
  if (meeting.round == round) sleep_on(meeting.round);
}

inline u32 own_lane() { return threadIdx.x % 32; }

// What every lane of the warp passed to this call.
HOT inline const Offer* exchange(Offer offer) {
  Warp& warp = warps[threadIdx.x / 32];
  Offer* offers = warp.offers[fibres[threadIdx.x].exchanges++ % 2];
  offers[own_lane()] = offer;
  meet(warp.meeting, 32);
  return offers;
}

// False if a block deadlocks.
HOT inline bool run_grid(u32 blocks, u32 threads, u32 seed, std::function<void()> body) {
  constexpr size_t STACK = 1 << 16;
  std::vector<char> stacks(threads * STACK);
  std::mt19937 random(seed);
  kernel_body = body;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared, 0xff, sizeof shared);
    fibres.assign(threads, {}), warps.assign(threads / 32, {}), meetings.assign(16, {}), barriers.clear();
    static u32 alive, idle_turns;
    for (alive = threads, idle_turns = 0; alive > 0;) {
      const u64 before = progress;
      const u32 first = random() % (threads / 32) * 32;
      for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
        Fibre& fibre = fibres[threadIdx.x];
        if (fibre.done || (fibre.watched && *fibre.watched == fibre.seen)) continue;
        if (_setjmp(scheduler)) continue;
        if (fibre.started) _longjmp(fibre.place, 1);
        fibre.started = true;
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {&stacks[threadIdx.x * STACK], 0, STACK};
        makecontext(&context, [] {
          kernel_body();
          fibres[threadIdx.x].done = true, --alive, ++progress;
          _longjmp(scheduler, 1);
        }, 0);
        setcontext(&context);
      }
      idle_turns = progress == before ? idle_turns + 1 : 0;
      if (idle_turns > 10000) return false;
    }
  }
  return true;
}

// CUDA's built-in functions

template <class To, class From> To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(u32 x) { return bits_as<float>(x); }
inline u32 __float_as_uint(float x) { return bits_as<u32>(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
using std::max, std::min;
inline void __syncthreads() { meet(meetings[0], fibres.size()); }
inline void __syncwarp() { exchange({}); }
template <class T> T __shfl_sync(u32, T x, u32 lane) {
  return bits_as<T>(exchange({{bits_as<u32>(x)}})[lane].a.word[0]);
}
template <class T> T __shfl_up_sync(u32 mask, T x, u32 reach) {
  return __shfl_sync(mask, x, own_lane() >= reach ? own_lane() - reach : own_lane());
}
template <class Combine> u32 reduce(u32 x, Combine combine) {
  const Offer* offers = exchange({{x}});
  x = offers[0].a.word[0];
  for (u32 lane = 1; lane < 32; ++lane) x = combine(x, offers[lane].a.word[0]);
  return x;
}
inline u32 __reduce_add_sync(u32, u32 x) { return reduce(x, std::plus<u32>()); }
inline u32 __reduce_min_sync(u32, u32 x) { return reduce(x, [](u32 a, u32 b) { return min(a, b); }); }
inline u32 __reduce_max_sync(u32, u32 x) { return reduce(x, [](u32 a, u32 b) { return max(a, b); }); }

// Numbers

inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_inverse(float x) { return 1 / x; }

template <class T> u32 round_to(float x) {
  if (same<T, f16>) return bits_as<u16>(_Float16(x));
  const u32 bits = bits_as<u32>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class T> u32 pack(float x, float y) { return round_to<T>(x) | round_to<T>(y) << 16; }
template <class T> Pair unpack(u32 word) {
  if (same<T, f16>) return {float(bits_as<_Float16>(u16(word))), float(bits_as<_Float16>(u16(word >> 16)))};
  return {bits_as<float>(word << 16), bits_as<float>(word & 0xffff0000)};
}

// Memory

inline u32 shared_base() { return 1024; }
template <class T> T& at(u32 address) { return *reinterpret_cast<T*>(shared + address); }
template <class T> T load_now(const T* address) { return *address; }
inline void prefetch(const void* address) { *static_cast<const volatile char*>(address); }
inline void prefetch_bytes(const void* address, u32 bytes) {
  prefetch(address), prefetch(static_cast<const char*>(address) + bytes - 1);
}
inline u64 cache_policy(bool) { return 0; }
inline void prefetch_map(const TensorMap&) {}

inline void start_piece(u32 target, const void* source, bool live) {
  memset(shared + target, 0xff, 16);
  fibres[threadIdx.x].pieces.open.push_back([=] {
    at<Quad>(target) = live ? *static_cast<const Quad*>(source) : Quad{};
  });
}
inline void commit_pieces() { fibres[threadIdx.x].pieces.commit(); }
template <int PENDING> void await_pieces() { fibres[threadIdx.x].pieces.drain(PENDING); }

inline void fence_async() {}
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// Calls move(16 bytes of the box in shared memory, their place in the tensor or null). Here a map is the
// address, then four sizes, byte strides and box sizes.
template <class Move> void for_box(u32 start, const TensorMap& map, std::array<u64, 4> corner, Move move) {
  const u64 *sizes = map.opaque + 1, *strides = sizes + 4, *box = strides + 4;
  for (u32 element = 0; element < box[0] * box[1] * box[2] * box[3]; element += 8) {
    u64 address = map.opaque[0], rest = element;
    bool inside = true;
    for (int axis = 0; axis < 4; rest /= box[axis++]) {
      const u64 index = corner[axis] + rest % box[axis];
      inside &= index < sizes[axis], address += index * strides[axis];
    }
    move(at<Quad>(swizzled(start + 2 * element)), inside ? reinterpret_cast<Quad*>(address) : nullptr);
  }
}

inline void start_box(u32 target, const TensorMap& map, u32 a, u32 b, u32 c, u32 d, u32 barrier, u64) {
  for_box(target, map, {a, b, c, d}, [](Quad& piece, Quad*) { piece = {~0u, ~0u, ~0u, ~0u}; });
  ++barriers.at(barrier).changes;
  barriers.at(barrier).copies.push_back([=, &map] {
    u32& bytes = barriers.at(barrier).bytes;
    for_box(target, map, {a, b, c, d}, [&](Quad& piece, Quad* source) {
      piece = source ? *source : Quad{}, bytes -= 16;
    });
  });
}

inline void store_box(u32 source, const TensorMap& map, u32 a, u32 b, u32 c, u32 d) {
  fibres[threadIdx.x].stores.open.push_back([=, &map] {
    for_box(source, map, {a, b, c, d}, [](Quad& piece, Quad* target) { if (target) *target = piece; });
  });
}
inline void await_stores() { yield(), fibres[threadIdx.x].stores.commit(), fibres[threadIdx.x].stores.drain(0); }

inline void store_word(u32 address, u32 word) { at<u32>(address) = word; }
inline u32 load_word(u32 address) { return at<u32>(address); }
inline Quad load_quad(u32 address) { return at<Quad>(address); }
inline void store_quad(u32 address, Quad words) { at<Quad>(address) = words; }

HOT inline Quad move_blocks(u32 address, Quad words, bool transposed, bool store) {
  const Offer* offers = exchange({{address}});
  for (u32 block = 0; block < 4; ++block)
    for (u32 n = 0; n < 2; ++n) {
      u32 row = own_lane() / 4, column = own_lane() % 4 * 2 + n;
      if (transposed) std::swap(row, column);
      u16& element = at<u16>(offers[8 * block + row].a.word[0] + 2 * column);
      if (store) element = words.word[block] >> 16 * n;
      else words.word[block] |= u32(element) << 16 * n;
    }
  __syncwarp();
  return words;
}
inline Quad load_blocks(u32 address) { return move_blocks(address, {}, false, false); }
inline Quad load_blocks_transposed(u32 address) { return move_blocks(address, {}, true, false); }
inline void store_blocks(u32 address, Quad words) { move_blocks(address, words, false, true); }
inline void store_blocks_transposed(u32 address, Quad words) { move_blocks(address, words, true, true); }
inline u32 transpose_block(u32 word) {
  const Offer* offers = exchange({{word}});
  const u32 row = own_lane() / 4, column = own_lane() % 4 * 2;
  auto element = [&](u32 n) { return offers[(column + n) * 4 + row / 2].a.word[0] >> row % 2 * 16 & 0xffff; };
  return element(0) | element(1) << 16;
}

// Synchronisation

inline bool elected() { return __syncwarp(), own_lane() == 0; }
inline void init_barrier(u32 address, u32 arrivals) { barriers[address] = {arrivals, arrivals}; }
inline void settle(Barrier& barrier) {
  if (barrier.missing == 0 && barrier.bytes == 0) barrier.missing = barrier.expected, ++barrier.phase;
}
inline void arrive_expecting(u32 address, u32 bytes) {
  Barrier& barrier = barriers.at(address);
  barrier.bytes += bytes, --barrier.missing, ++barrier.changes, ++progress;
  settle(barrier);
}
inline void arrive(u32 address) { arrive_expecting(address, 0); }
inline void await_barrier(u32 address, u32 parity) {
  for (Barrier& barrier = barriers.at(address); barrier.phase % 2 == parity;) {
    if (barrier.copies.empty()) sleep_on(barrier.changes);
    for (auto& copy : std::exchange(barrier.copies, {})) copy(), ++barrier.changes, ++progress;
    settle(barrier);
  }
}
inline void pass_meeting(u32 id, u32 threads) { __syncwarp(), join(meetings[id], threads); }
inline void await_meeting(u32 id, u32 threads) { meet(meetings[id], threads); }
template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

// Products. A row of an operand is eight words, four lanes' worth in each of two registers.

struct Row { u32 word[8]; };

template <class T> float dot(const Row& a, const Row& b) {
  float sum = 0;
  for (int i = 0; i < 8; ++i) {
    if constexpr (same<T, float>) {
      sum += bits_as<float>(a.word[i] & 0xffffe000) * bits_as<float>(b.word[i] & 0xffffe000);
    } else {
      const Pair x = unpack<T>(a.word[i]), y = unpack<T>(b.word[i]);
      sum += x.x * y.x + x.y * y.y;
    }
  }
  return sum;
}

inline Row own_row(const Offer* offers, u32 half) {
  Row row;
  for (u32 i = 0; i < 8; ++i) row.word[i] = offers[own_lane() / 4 * 4 + i % 4].a.word[i / 4 * 2 + half];
  return row;
}

template <class T> void mma(float* sum, Quad a, u32 b0, u32 b1) {
  const Offer* offers = exchange({a, {b0, b1}});
  for (u32 n = 0; n < 2; ++n) {
    Row column;
    for (u32 i = 0; i < 8; ++i) column.word[i] = offers[(own_lane() % 4 * 2 + n) * 4 + i % 4].b[i / 4];
    for (u32 half = 0; half < 2; ++half) sum[2 * half + n] += dot<T>(own_row(offers, half), column);
  }
}

inline void mma_f16(u32& top, u32& bottom, Quad a, u32 b0, u32 b1) {
  float sum[] = {unpack<f16>(top).x, unpack<f16>(top).y, unpack<f16>(bottom).x, unpack<f16>(bottom).y};
  mma<f16>(sum, a, b0, b1);
  top = pack<f16>(sum[0], sum[1]), bottom = pack<f16>(sum[2], sum[3]);
}

inline void begin_wgmma() {}
inline void commit_wgmma() { fibres[threadIdx.x].products.commit(); }
template <int PENDING> void await_wgmma() { fibres[threadIdx.x].products.drain(PENDING); }
template <class T> void pin(T&) {}

// Column n of the matrix that a descriptor with 128-byte swizzling names.
inline Row described_column(u64 descriptor, u32 n, bool transposed) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const u32 stride = (descriptor >> 32 & 0x3fff) << 4;
  u16 elements[16];
  for (u32 k = 0; k < 16; ++k) {
    const u32 address = start + (transposed ? n / 64 * leading + n % 64 * 2 + k / 8 * stride + k % 8 * 128
                                            : n / 8 * stride + n % 8 * 128 + 2 * k);
    elements[k] = at<u16>(swizzled(address));
  }
  Row column;
  memcpy(&column, elements, sizeof column);
  return column;
}

template <class T> void wgmma(float* sum, u32 columns, Quad a, u64 b, bool add, bool transposed) {
  const Offer* offers = exchange({a});
  const Row rows[] = {own_row(offers, 0), own_row(offers, 1)};
  fibres[threadIdx.x].products.open.push_back([=] {
    for (u32 i = 0; i < columns / 4; ++i) {
      const Row column = described_column(b, i / 2 * 8 + own_lane() % 4 * 2 + i % 2, transposed);
      for (u32 half = 0; half < 2; ++half) {
        float& element = sum[i / 2 * 4 + 2 * half + i % 2];
        element = (add ? element : 0) + dot<T>(rows[half], column);
      }
    }
  });
}
template <class T> void wgmma_32(float* sum, Quad a, u64 b, bool add) { wgmma<T>(sum, 32, a, b, add, false); }
template <class T> void wgmma_128(float* sum, Quad a, u64 b) { wgmma<T>(sum, 128, a, b, true, true); }

#define PRODUCTS(T) INSTANCE void mma<T>(float*, Quad, u32, u32); \
  INSTANCE void wgmma<T>(float*, u32, Quad, u64, bool, bool);
PRODUCTS(bf16) PRODUCTS(f16) PRODUCTS(float)
