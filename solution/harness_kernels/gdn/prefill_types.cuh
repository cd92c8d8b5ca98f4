// Plain types that the settings of a build are written in. No system header is needed.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct alignas(8) Pair { float x, y; };
struct alignas(16) Quad { u32 word[4]; };
struct alignas(128) TensorMap { u64 opaque[16]; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// The stride, in elements, of a tensor's first axis (tokens or slots) and of its head axis.
struct Strides { i64 outer, head; };

enum class Decay { none, linear, log, raw };
enum class Strength { one, linear, logit };

// The short kernel, and the long one by how much of a head a block takes.
enum class Build { short_batch, half_head, whole_head };
