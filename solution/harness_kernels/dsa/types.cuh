// Plain types. No system header is needed.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;

struct alignas(8) Pair { float x, y; };
struct alignas(16) Floats { float at[4]; };
struct alignas(16) Quad { u32 word[4]; };

constexpr u32 WARP = 0xffffffff;
constexpr u32 TOP_K = 2048;

#define DEVICE __device__ __forceinline__

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }
