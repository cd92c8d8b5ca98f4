// One function per machine instruction. The tests replace this file to run the kernels on a CPU.
//
// In a matrix fragment, lane 4g + c holds row g and columns 2c and 2c + 1 of each 8x8 block.
#ifndef DSA_PTX
#define DSA_PTX
#include "types.cuh"

#define QUAD(mode, q) mode(q.word[0]), mode(q.word[1]), mode(q.word[2]), mode(q.word[3])

template <class Layout> DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 shared[];
  return *reinterpret_cast<Layout*>(shared);
}
DEVICE u32 offset(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

// Numbers

DEVICE float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float fast_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float fast_inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

DEVICE u32 pack_bf16(float x, float y) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  return word;
}

DEVICE u32 scale_bf16(u32 pair, float factor) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(pack_bf16(factor, factor)));
  return pair;
}
DEVICE u32 pack_f16(float x, float y) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  return word;
}
DEVICE Pair unpack_f16(u32 word) {
  Pair pair;
  asm("{.reg .f16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
      : "=f"(pair.x), "=f"(pair.y) : "r"(word));
  return pair;
}

// Four e4m3 numbers as two pairs of f16, exactly.
DEVICE void widen_e4m3(u32 word, u32& first, u32& second) {
  asm("{.reg .b16 x, y; mov.b32 {x, y}, %2; cvt.rn.f16x2.e4m3x2 %0, x; cvt.rn.f16x2.e4m3x2 %1, y;}"
      : "=r"(first), "=r"(second) : "r"(word));
}

// Global memory

// These loads stay on their side of a barrier: the compiler would sink a plain one to its first use.
DEVICE u32 load_word(const void* address) {
  u32 word;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}
DEVICE Quad load_quad(const void* address) {
  Quad q;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : QUAD("=r", q) : "l"(address) : "memory");
  return q;
}

// Without the branch that the compiler would put around it.
DEVICE void store_if(bool wanted, i32* address, i32 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}"
               ::"r"(u32(wanted)), "l"(address), "r"(value) : "memory");
}

// Starts a copy of 16 bytes to shared memory, or of 16 zeros without touching `source`.
DEVICE void start_copy(void* target, const void* source, bool live = true) {
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip;}"
               ::"r"(offset(target)), "l"(source), "r"(u32(live)) : "memory");
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(offset(barrier)) : "memory");
}

// Orders this thread's use of shared memory before wgmma's.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Shared memory, as four 8x8 blocks of 16-bit numbers. Lane 8b + r names row r of block b.

DEVICE Quad load_blocks(const void* row) {
  Quad q;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : QUAD("=r", q) : "r"(offset(row)) : "memory");
  return q;
}
DEVICE Quad load_blocks_transposed(const void* row) {
  Quad q;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : QUAD("=r", q) : "r"(offset(row)) : "memory");
  return q;
}
DEVICE void store_blocks(void* row, Quad q) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(offset(row)), QUAD("r", q) : "memory");
}

// Barriers in shared memory

DEVICE void init_barrier(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(offset(barrier)), "r"(arrivals) : "memory");
}
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(offset(barrier)), "r"(bytes) : "memory");
}
DEVICE void await_barrier(u64* barrier, u32 parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra AGAIN;}" ::"r"(offset(barrier)), "r"(parity) : "memory");
}

// Barriers that need no setting up: `threads` in all pass or wait at the same `id`.
DEVICE void pass_meeting(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void await_meeting(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int COUNT> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Clusters. The hardware starts the blocks of a cluster together, so they may wait for each other.

DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void release_to_cluster() { asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory"); }
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }

DEVICE u32 offset_in(u32 rank, const void* shared) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(offset(shared)), "r"(rank));
  return address;
}
// Stores to `target` in the block of that rank, whose `barrier` counts the bytes.
DEVICE void send(u32 rank, float* target, float value, u64* barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               ::"r"(offset_in(rank, target)), "f"(value), "r"(offset_in(rank, barrier)) : "memory");
}
DEVICE void send(u32 rank, Pair* target, Pair value, u64* barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1,%2}, [%3];"
               ::"r"(offset_in(rank, target)), "f"(value.x), "f"(value.y), "r"(offset_in(rank, barrier))
               : "memory");
}
DEVICE void send(u32 rank, Quad* target, Quad value, u64* barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];"
               ::"r"(offset_in(rank, target)), QUAD("r", value), "r"(offset_in(rank, barrier)) : "memory");
}

// Products of one warp: sum[16x8] += a[16x16] b[8x16]^T

#define MMA(name, type)                                                                 \
  DEVICE void name(float* sum, Quad a, u32 b0, u32 b1) {                                \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                  \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                         \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                        \
        : QUAD("r", a), "r"(b0), "r"(b1));                                              \
  }
MMA(mma_bf16, "bf16")
MMA(mma_f16, "f16")

// Hopper's asynchronous product of four warps: sum[64x64] += a[64x16] b[64x16]^T. Each warp holds 16 rows of
// a and of the sum. The rows of b are 128 bytes apart in shared memory, with 128-byte swizzling.

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void await_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
// Keeps the compiler from moving a use of `x` across the instructions above.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

#define EIGHT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
DEVICE void wgmma_f16(float* sum, Quad a, const void* b) {
  const u64 descriptor = 1ull << 62 | 64ull << 32 | 1 << 16 | (offset(b) & 0x3ffff) >> 4;
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
               "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
               "{%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
               : EIGHT(sum, 0), EIGHT(sum, 8), EIGHT(sum, 16), EIGHT(sum, 24)
               : QUAD("r", a), "l"(descriptor));
}

#endif
