// A feeding warp: owns one stage, and takes every STAGES-th chunk through it from its inputs to its outputs.
#pragma once
#include "prefill_prepare.cuh"

// `tokens` is what is left of the sequence. The maps' second axis ends after 32 rows, so starting late on it
// yields zeros for the rows past the sequence's end, and never the next sequence's numbers.
DEVICE void fetch_chunk(const Maps& maps, Share share, Span tokens, Stage stage) {
  const u32 key_head = share.head / (VALUE_HEADS / KEY_HEADS);
  const u32 count = tokens.length < CHUNK ? tokens.length : CHUNK, late = CHUNK - count, end = tokens.start + count;
  arrive_expecting(stage.fetched, (4 + VALUE_TILES) * TILE);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    start_box(stage.tiles + KEYS + half * HALF, maps.k, 64 * half, late, end, key_head, stage.fetched);
    start_box(stage.tiles + QUERIES + half * HALF, maps.q, 64 * half, late, end, key_head, stage.fetched);
  }
#pragma unroll
  for (int i = 0; i < VALUE_TILES; ++i)
    start_box(stage.tiles + VALUES + i * TILE, maps.v, share.first_row + 64 * i, late, end, share.head, stage.fetched);
}

// The same without TMA, which takes a microsecond to start. Keys, queries and values are a group each.
DEVICE void fetch_first_chunk(const Arguments& args, Share share, Span tokens, Stage stage, u32 lane) {
  const u32 key_head = share.head / (VALUE_HEADS / KEY_HEADS), channel = lane % 8 * 8;
  const u32 place = piece_at(stage.tiles, lane / 8, lane % 8), token = tokens.start + lane / 8;
  auto fetch = [&](u32 tile, u32 next_tile, int tiles, const Element* source, i64 stride, bool needed) {
    source += token * stride + channel;
#pragma unroll
    for (int row = 0; row < CHUNK; row += 4)
#pragma unroll
      for (int i = 0; i < tiles; ++i) {
        const bool live = needed && row + int(lane / 8) < tokens.length;
        start_piece(beyond(place, row, 0) + tile + i * next_tile, source + row * stride + 64 * i, live);
      }
    commit_pieces();
  };
  fetch(KEYS, HALF, 2, args.k + key_head * K.head, K.outer, true);
  fetch(QUERIES, HALF, 2, args.q + key_head * Q.head, Q.outer, true);
  fetch(VALUES, TILE, VALUE_TILES, args.v + share.head * V.head + share.first_row, V.outer, channel < share.rows);
}

struct Gates { Gate g; Beta beta; };

DEVICE Gates load_gates(const Arguments& args, u32 head, Span tokens, u32 lane) {
  Gates gates = {};
  const u32 token = tokens.start + lane;
  if (int(lane) < tokens.length) {
    if constexpr (DECAY != Decay::none) gates.g = load_now(args.g + token * G.outer + head * G.head);
    if constexpr (STRENGTH != Strength::one) gates.beta = load_now(args.beta + token * BETA.outer + head * BETA.head);
  }
  return gates;
}

DEVICE void feed_chunks(const Arguments& args, const Maps& maps, Share share, u32 index, u32 lane) {
  const Stage stage = stage_at(index);
  const Offsets offsets(args, share.sequence);
  ALog A_log = {};
  DtBias dt_bias = {};
  if constexpr (DECAY == Decay::raw) {
    A_log = load_now(args.A_log + share.head * A_LOG_STRIDE);
    dt_bias = load_now(args.dt_bias + share.head * DT_BIAS_STRIDE);
  }

  // A lone sequence nearly always has all the tokens, so they are asked for before cu_seqlens has arrived.
  // The warps take turns, so that chunks arrive in their order.
  Span guess = {0, args.tokens};
  if (args.sequences > 1) guess = offsets.span(args.tokens);
  Span tokens = after_chunks(guess, index);
  Gates gates = load_gates(args, share.head, tokens, lane);
  if (index > 0) await_meeting(index, 64);
  if (tokens.length > 0) fetch_first_chunk(args, share, tokens, stage, lane);
  if (index + 1 < STAGES) pass_meeting(index + 1, 64);
  if (tokens.length <= 0) return;

  const Span sequence = offsets.span(args.tokens);
  const Leg leg(args, sequence);
  tokens = after_chunks(leg.tokens, index);
  if (sequence.length != guess.length || tokens.length <= 0) {
    await_pieces<0>();
    if (tokens.length <= 0) return;
    gates = load_gates(args, share.head, tokens, lane);
    fetch_first_chunk(args, share, tokens, stage, lane);
  }

  for (u32 round = 0;; ++round) {
    const float step = log2_decay(widen(gates.g), widen(A_log), widen(dt_bias));
    const bool decays = DECAY != Decay::none && int(lane) < tokens.length;
    const bool silent = round * STAGES + index < leg.silent_chunks;
    const float strength = strength_of(widen(gates.beta));
    if (silent) prepare_chunk<false>(stage, round, decays ? step : 0.0f, strength, args.scale, lane);
    else prepare_chunk<true>(stage, round, decays ? step : 0.0f, strength, args.scale, lane);
    await_pieces<0>();
    if constexpr (WGMMA) fence_async();
    arrive(stage.ready);

    const Span next = after_chunks(tokens, STAGES);
    gates = load_gates(args, share.head, next, lane);
    Element* out = args.out + (tokens.start + lane / 8) * OUT.outer + share.head * OUT.head;
    out += share.first_row + lane % 8 * 8;
    const int count = !silent && lane % 8 * 8 < share.rows ? tokens.length - int(lane / 8) : 0;
    await_barrier(stage.scanned, round & 1);
    const u32 place = piece_at(stage.tiles + VALUES, lane / 8, lane % 8);
    Quad outputs[CHUNK / 4][VALUE_TILES];
#pragma unroll
    for (int row = 0; row < CHUNK; row += 4)
#pragma unroll
      for (int i = 0; i < VALUE_TILES; ++i) outputs[row / 4][i] = load_quad(beyond(place, row, 0) + i * TILE);
    if (next.length > 0) {
      fence_async();
      __syncwarp();
      if (elected()) fetch_chunk(maps, share, next, stage);
    }
#pragma unroll
    for (int row = 0; row < CHUNK; row += 4)
#pragma unroll
      for (int i = 0; i < VALUE_TILES; ++i)
        if (row < count) *reinterpret_cast<Quad*>(out + row * OUT.outer + 64 * i) = outputs[row / 4][i];
    if (next.length <= 0) return;
    tokens = next;
  }
}
