// The instructions that only these kernels use.
#ifndef DSA_PTX
#define DSA_PTX
#include "../common/base_ptx.cuh"
#include "types.cuh"

DEVICE u32 scale_bf16(u32 pair, float factor) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(pack<bf16>(factor, factor)));
  return pair;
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

// Adds to a counter, and returns what it held. The thread then sees all that those before it had seen.
DEVICE u32 add_in_order(u32* counter, u32 amount) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(amount) : "l"(counter) : "memory");
  return amount;
}

// As start_copy, under an L2 policy.
DEVICE void start_copy_with(u64 policy, void* target, const void* source, bool live) {
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0;"
               "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3;}"
               ::"r"(address_of(target)), "l"(source), "r"(u32(live)), "l"(policy) : "memory");
}

// Has TMA fetch a run of bytes. The barrier's phase waits for them, if this thread has yet to arrive.
// Without STREAMING it names no L2 policy, which is faster than naming the usual one.
template <bool STREAMING> DEVICE void copy_bytes(void* target, const void* source, u32 bytes, u64* barrier) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
               ::"r"(address_of(barrier)), "r"(bytes) : "memory");
  if constexpr (STREAMING)
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(address_of(target)), "l"(source), "r"(bytes), "r"(address_of(barrier)), "l"(evict_first())
                 : "memory");
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(address_of(target)), "l"(source), "r"(bytes), "r"(address_of(barrier)) : "memory");
}

// Clusters. The hardware starts the blocks of a cluster together, so they may wait for each other.

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void release_to_cluster() { asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory"); }
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }
// As `await_barrier`, for one that other blocks of the cluster complete.
DEVICE void await_sent(u64* barrier, u32 parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
               "@!done bra AGAIN;}" ::"r"(address_of(barrier)), "r"(parity) : "memory");
}

DEVICE u32 offset_in(u32 rank, const void* place) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(place)), "r"(rank));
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

// Names rows for wgmma that are 128 bytes apart in shared memory, with 128-byte swizzling. Adding n moves it on
// by 16 n bytes.
DEVICE u32 describe(const void* rows) { return 1 << 16 | (address_of(rows) & 0x3ffff) >> 4; }

// Hopper's asynchronous product of four warps: sum[64x64] = a[64x16] b[64x16]^T, or += with ADD. Each warp holds
// 16 rows of a and of the sum.
template <bool ADD> DEVICE void wgmma_f16(float* sum, Quad a, u32 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
               "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
               "{%32,%33,%34,%35}, %36, %37, 1, 1, 0;"
               : SIXTEEN(sum, 0), SIXTEEN(sum, 16)
               : QUAD("r", a), "l"(1ull << 62 | 64ull << 32 | b), "n"(int(ADD)));
}

#endif
