// A chunk's gates, with a token to each lane.
#pragma once
#include "layout.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// log2 of the share of the state that a token keeps.
DEVICE float log2_decay(float g, float A_log, float bias) {
  if constexpr (DECAY == Decay::raw) {
    float x = g + bias, small = fast_exp2(-fabsf(x) * LOG2_E);
    // 1 + small rounds away the slow decays, so those take the series of log1p.
    float series = small * (1.0f - small * (0.5f - small * (1.0f / 3 - small * 0.25f)));
    g = -fast_exp2(A_log * LOG2_E) * (fmaxf(x, 0.0f) + (small < 0.03f ? series : LN_2 * fast_log2(1.0f + small)));
  }
  // The fast logarithm's error near 1 would add up over a long sequence.
  g = DECAY == Decay::linear ? log2f(g) : g * LOG2_E;
  return g < LOG_DECAY_FLOOR * LOG2_E ? LOG_DECAY_FLOOR * LOG2_E : g;
}

DEVICE float strength_of(float beta) {
  if constexpr (STRENGTH == Strength::logit) return fast_inverse(1.0f + fast_exp2(-beta * LOG2_E));
  return STRENGTH == Strength::one ? 1.0f : beta;
}

// As they lie in memory, so that nothing waits for them before they are needed.
struct HeadGates {
  ALog A_log = {};
  DtBias dt_bias = {};
  DEVICE HeadGates(const Arguments& args, u32 head) {
    if constexpr (DECAY == Decay::raw) {
      A_log = load_now(args.A_log + head * A_LOG_STRIDE);
      dt_bias = load_now(args.dt_bias + head * DT_BIAS_STRIDE);
    }
  }
};

struct TokenGates {
  Gate g = {};
  Beta beta = {};
  bool live;
  // `tokens` is what is left of the sequence.
  DEVICE TokenGates(const Arguments& args, u32 head, Span tokens, u32 lane) : live(int(lane) < tokens.length) {
    const u32 token = tokens.start + lane;
    if (DECAY != Decay::none && live) g = load_now(args.g + token * G.outer + head * G.head);
    if (STRENGTH != Strength::one && live) beta = load_now(args.beta + token * BETA.outer + head * BETA.head);
  }
};

struct Gates {
  float running;  // log2 of the decay from the chunk's start through this token
  float strength;
};

// Rows past the sequence's end are zero and do not decay.
DEVICE Gates gates_of(HeadGates head, TokenGates token, u32 lane) {
  const float step = log2_decay(widen(token.g), widen(head.A_log), widen(head.dt_bias));
  return {running_sum(DECAY != Decay::none && token.live ? step : 0.0f, lane), strength_of(widen(token.beta))};
}
