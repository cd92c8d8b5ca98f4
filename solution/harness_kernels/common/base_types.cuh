// The plain types of every family's CUDA kernels. No system header is needed.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct alignas(8) Pair { float x, y; };
struct alignas(8) Twin { u32 word[2]; };
struct alignas(16) Quad { u32 word[4]; };
struct alignas(128) TensorMap { u64 opaque[16]; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

constexpr u32 ALL_LANES = 0xffffffff;

__host__ __device__ constexpr u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
