// One function per machine instruction. The tests replace this file to run the kernel on a CPU.
//
// Shared memory is addressed by 32-bit offsets. In a matrix fragment, lane 4g + c holds row g and columns
// 2c and 2c + 1 of each 8x8 block.
#ifndef PREFILL_PTX
#define PREFILL_PTX
#include "prefill_types.cuh"

#define DEVICE __device__ __forceinline__

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) unsigned char shared[];
  return u32(__cvta_generic_to_shared(shared)) & 0x3fc00;  // The bits above name a block of a cluster.
}

// Numbers

DEVICE float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float fast_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float fast_inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

template <class T> DEVICE u32 pack(float x, float y) {
  u32 word;
  if constexpr (same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));
  return word;
}

template <class T> DEVICE Pair unpack(u32 word) {
  if constexpr (same<T, bf16>) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  Pair pair;
  asm("{.reg .f16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
      : "=f"(pair.x), "=f"(pair.y) : "r"(word));
  return pair;
}

// Memory

// Loads an input early, so that its latency overlaps what was meant to. A block's warps share it in the L1 cache.
template <class T> DEVICE T load_now(const T* address) {
  if constexpr (sizeof(T) == 2) {
    u16 bits;
    asm volatile("ld.global.nc.b16 %0, [%1];" : "=h"(bits) : "l"(address) : "memory");
    return {bits};
  } else if constexpr (sizeof(T) == 4) {
    u32 bits;
    asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(bits) : "l"(address) : "memory");
    return __builtin_bit_cast(T, bits);
  } else {
    T value;
    asm volatile("ld.global.nc.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
  }
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void prefetch_bytes(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Starts a copy of 16 bytes, or of 16 zeros without touching `source`.
DEVICE void start_piece(u32 target, const void* source, bool live) {
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip;}"
               ::"r"(target), "l"(source), "r"(u32(live)) : "memory");
}
DEVICE void commit_pieces() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_pieces() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// An L2 policy for data that is used once, or the usual one.
DEVICE u64 cache_policy(bool evict_first) {
  u64 policy;
  if (evict_first) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Has TMA fetch the map's box at (a, b, c, d); `barrier` counts the bytes.
DEVICE void start_box(u32 target, const TensorMap& map, u32 a, u32 b, u32 c, u32 d, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
               ::"r"(target), "l"(&map), "r"(a), "r"(b), "r"(c), "r"(d), "r"(barrier), "l"(policy) : "memory");
}

// Has TMA write a box, less what lies outside the map.
DEVICE void store_box(u32 source, const TensorMap& map, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               ::"r"(source), "l"(&map), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
// Waits until TMA has read all that this thread gave it to write.
DEVICE void await_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Orders this thread's use of shared memory before that of TMA and of wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_word(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}
DEVICE u32 load_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

#define QUAD(mode, q) mode(q.word[0]), mode(q.word[1]), mode(q.word[2]), mode(q.word[3])
#define QUAD_LOAD(name, instruction)                                                              \
  DEVICE Quad name(u32 address) {                                                                 \
    Quad q;                                                                                       \
    asm volatile(instruction " {%0,%1,%2,%3}, [%4];" : QUAD("=r", q) : "r"(address) : "memory"); \
    return q;                                                                                     \
  }
#define QUAD_STORE(name, instruction)                                                            \
  DEVICE void name(u32 address, Quad q) {                                                        \
    asm volatile(instruction " [%0], {%1,%2,%3,%4};" ::"r"(address), QUAD("r", q) : "memory"); \
  }
QUAD_LOAD(load_quad, "ld.shared.v4.u32")
QUAD_STORE(store_quad, "st.shared.v4.u32")
// Four 8x8 blocks of 16-bit numbers. Lane 8b + r names row r of block b.
QUAD_LOAD(load_blocks, "ldmatrix.sync.aligned.m8n8.x4.shared.b16")
QUAD_LOAD(load_blocks_transposed, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16")
QUAD_STORE(store_blocks, "stmatrix.sync.aligned.m8n8.x4.shared.b16")
QUAD_STORE(store_blocks_transposed, "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16")

DEVICE u32 transpose_block(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Synchronisation

// True in one lane of the warp.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void await_barrier(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra AGAIN;}" ::"r"(barrier), "r"(parity) : "memory");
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

// Products of one warp: sum[16x8] += a[16xk] b[8xk]^T

#define FOUR(mode, d, i) mode(d[i]), mode(d[i + 1]), mode(d[i + 2]), mode(d[i + 3])
#define MMA(shape, type)                                                                          \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                             \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                     \
      : FOUR("+f", sum, 0) : QUAD("r", a), "r"(b0), "r"(b1))

// k is 16 for 16-bit T. For float, which is cut to tf32, it is 8 and lane 4g + c holds columns c and c + 4.
template <class T> DEVICE void mma(float* sum, Quad a, u32 b0, u32 b1) {
  if constexpr (same<T, bf16>) MMA("m16n8k16", "bf16");
  else if constexpr (same<T, f16>) MMA("m16n8k16", "f16");
  else MMA("m16n8k8", "tf32");
}

// The sum is f16 too, so that it is an operand as it stands.
DEVICE void mma_f16(u32& top, u32& bottom, Quad a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(top), "+r"(bottom) : QUAD("r", a), "r"(b0), "r"(b1));
}

// Hopper's asynchronous products of four warps: each holds 16 rows of a and of the sum; b is a descriptor.

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of `x` across the instructions above.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

#define SIXTEEN(mode, d, i) FOUR(mode, d, i), FOUR(mode, d, i + 4), FOUR(mode, d, i + 8), FOUR(mode, d, i + 12)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_32(shape, type, flags)                                                              \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type                        \
               " {" FIRST_16 "}, {%16,%17,%18,%19}, %20, " flags ";"                              \
               : SIXTEEN("+f", sum, 0) : QUAD("r", a), "l"(b))
#define WGMMA_128(type)                                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" FIRST_16         \
               ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"                 \
               ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"                 \
               ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"                 \
               "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"                                           \
               : SIXTEEN("+f", sum, 0), SIXTEEN("+f", sum, 16), SIXTEEN("+f", sum, 32),           \
                 SIXTEEN("+f", sum, 48) : QUAD("r", a), "l"(b))

// sum[64x32] = a b[32xk]^T, or += with `add`
template <class T> DEVICE void wgmma_32(float* sum, Quad a, u64 b, bool add) {
  if constexpr (same<T, bf16>) {
    if (add) WGMMA_32("m64n32k16", "bf16", "1, 1, 1, 0");
    else WGMMA_32("m64n32k16", "bf16", "0, 1, 1, 0");
  } else if constexpr (same<T, f16>) {
    if (add) WGMMA_32("m64n32k16", "f16", "1, 1, 1, 0");
    else WGMMA_32("m64n32k16", "f16", "0, 1, 1, 0");
  } else {
    if (add) WGMMA_32("m64n32k8", "tf32", "1, 1, 1");
    else WGMMA_32("m64n32k8", "tf32", "0, 1, 1");
  }
}

// sum[64x128] += a b[16x128]
template <class T> DEVICE void wgmma_128(float* sum, Quad a, u64 b) {
  if constexpr (same<T, bf16>) WGMMA_128("bf16");
  else WGMMA_128("f16");
}

#endif
