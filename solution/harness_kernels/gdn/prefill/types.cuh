// The types that the settings of a build are written in.
#pragma once
#include "../../common/base_types.cuh"

// The stride, in elements, of a tensor's first axis (tokens or slots) and of its head axis.
struct Strides { i64 outer, head; };

enum class Decay { none, linear, log, raw };
enum class Strength { one, linear, logit };

// The short kernel, and the long one by how much of a head a block takes.
enum class Build { short_batch, half_head, whole_head };
