// One function per machine instruction.
//
// In a matrix fragment, lane 4g + c holds row g and columns 2c and 2c + 1 of each 8x8 block.
#pragma once
#include "types.cuh"

template <class T> DEVICE T& shared_memory() {
  static_assert(sizeof(T) <= SHARED_BYTES);
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}
DEVICE u32 address_of(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

// Keeps the compiler from working a value out afresh wherever it is used.
DEVICE void pin(u32& number) { asm volatile("" : "+r"(number)); }
DEVICE void pin(const u8*& pointer) { asm volatile("" : "+l"(pointer)); }

// Numbers

DEVICE float widen(float x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE u32 pack_bf16(float x, float y) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  return word;
}
DEVICE u32 pack_f16(float x, float y) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  return word;
}
DEVICE u16 pack_e4m3(float x, float y) {
  u16 both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(both) : "f"(x), "f"(y));
  return both;
}
// Exact: four values become two words of two.
DEVICE Twin e4m3_to_f16(u32 four) {
  Twin wide;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(wide.word[0]), "=r"(wide.word[1]) : "r"(four));
  return wide;
}
// The larger magnitude in each half, with any sign.
DEVICE u32 larger_bf16(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE float silu(float x) {
  float share = x * -1.44269504f;
  asm("{ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;}" : "+f"(share));
  return x * share;
}

// Global memory

#define QUAD(mode, q) mode(q.word[0]), mode(q.word[1]), mode(q.word[2]), mode(q.word[3])

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void add_bf16(bf16* target, Quad eight) {
  asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1,%2,%3,%4};" ::"l"(target), QUAD("r", eight) : "memory");
}
// For what no block will read.
DEVICE void store_streaming(bf16* target, Quad eight) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(target), QUAD("r", eight) : "memory");
}
// Whoever acquires the new count sees the writes that this thread has made or waited for.
DEVICE void count_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE u32 load_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Copies to shared memory

DEVICE void copy_16_bytes(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address_of(target)), "l"(source) : "memory");
}
DEVICE void copy_float(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address_of(target)), "l"(source) : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// L2 policies. What is read only once should not push out anything else.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
DEVICE u64 evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
// Has TMA fetch the box that starts at a row and a block; `barrier` counts the bytes. A row's 16-byte piece p
// lands at place p ^ row % 8.
DEVICE void copy_box(void* target, const TensorMap& map, u32 row, u32 block, u64& barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(address_of(target)), "l"(&map), "r"(0), "r"(row), "r"(block), "r"(address_of(&barrier)),
               "l"(policy) : "memory");
}
DEVICE void prefetch_box(const TensorMap& map, u32 row, u32 block, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
               ::"l"(&map), "r"(0), "r"(row), "r"(block), "l"(policy) : "memory");
}
// Orders ordinary uses of shared memory before those of TMA and of wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four blocks of 8 rows of 16 bytes. Lane 8b + r names row r of block b; lane 4g + c holds word c of row g.
DEVICE Quad load_blocks(const void* row) {
  Quad q;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : QUAD("=r", q) : "r"(address_of(row)) : "memory");
  return q;
}
DEVICE void store_blocks(void* row, Quad q) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(address_of(row)), QUAD("r", q) : "memory");
}

// Synchronisation within a block

// True in one lane of the warp.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
DEVICE void init_barrier(u64& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(&barrier)), "r"(arrivals) : "memory");
}
DEVICE void arrive(u64& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(&barrier)) : "memory");
}
DEVICE void arrive_expecting(u64& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(address_of(&barrier)), "r"(bytes) : "memory");
}
// Arrives once this thread's copy_16_bytes and copy_float are done.
DEVICE void arrive_after_copies(u64& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address_of(&barrier)) : "memory");
}
DEVICE void await_barrier(u64& barrier, u32 parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra AGAIN;}" ::"r"(address_of(&barrier)), "r"(parity) : "memory");
}
DEVICE bool has_completed(u64& barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done) : "r"(address_of(&barrier)), "r"(parity) : "memory");
  return done;
}
// A barrier for some of a block's warps, `threads` in all.
DEVICE void sync_some(u32 threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

template <int COUNT> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Products

#define FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(d, i) FOUR(d, i), FOUR(d, i + 4), FOUR(d, i + 8), FOUR(d, i + 12)

// sum[16x8] += a[16x16] b[8x16]^T in f16, by one warp.
DEVICE void mma(float* sum, Quad a, Twin b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : FOUR(sum, 0) : QUAD("r", a), "r"(b.word[0]), "r"(b.word[1]));
}

// Names rows of 128 bytes, laid out as by copy_box, for wgmma. Adding n moves it on by 16 n bytes.
DEVICE u32 describe(const void* rows) { return (address_of(rows) & 0x3ffff) >> 4; }
// The rest of a descriptor: 128-byte swizzle, and 1024 bytes to the next eight rows.
DEVICE u64 complete(u32 rows) { return u64(0x40000000 | 1024 >> 4) << 32 | rows; }

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_wgmma(float (&sum)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : SIXTEEN(sum, 0), SIXTEEN(sum, 16), SIXTEEN(sum, 32), SIXTEEN(sum, 48) :: "memory");
}
// Starts sum[64x128] = a[64x32] b[128x32]^T in e4m3, or += with ADD, by four warps of 16 rows each.
template <bool ADD> DEVICE void wgmma(float (&sum)[64], u32 a, u32 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {"
               "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
               "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
               "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, %66, 1, 1;"
               : SIXTEEN(sum, 0), SIXTEEN(sum, 16), SIXTEEN(sum, 32), SIXTEEN(sum, 48)
               : "l"(complete(a)), "l"(complete(b)), "n"(int(ADD)));
}
