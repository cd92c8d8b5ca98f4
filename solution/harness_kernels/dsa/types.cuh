// What both kernels name.
#pragma once
#include "../common/base_types.cuh"

struct alignas(16) Floats { float at[4]; };

constexpr u32 TOP_K = 2048;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }
