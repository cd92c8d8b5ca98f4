// What a team of the short kernel does. Team n takes sequence n.
//
// A scan is faster when it writes no outputs. So one more team may repeat the longest sequence silently, run
// ahead, and write the last `tail` / 256 of its outputs and its state.
#pragma once
#include "prefill_layout.cuh"

struct Leg {
  u32 sequence;
  Span tokens;
  u32 silent_chunks = 0;  // So many at its start have no outputs.
  bool is_last = true;

  DEVICE Leg(const Arguments& args, u32 team, u32 longest, Span whole) : sequence(team), tokens(whole) {
    const u32 chunks = chunks_in(whole.length), early = chunks - (chunks * args.tail + 64) / 256;
    if (team == u32(args.sequences)) sequence = longest, silent_chunks = early;
    else if (team == longest && args.teams > args.sequences)
      tokens.length = min(whole.length, int(early * CHUNK)), is_last = false;
  }
};

// A lone sequence nearly always has all the tokens, so they can be asked for before cu_seqlens has arrived.
DEVICE Leg likely_leg(const Arguments& args, u32 team) {
  return Leg(args, team, 0, {0, args.sequences == 1 ? args.tokens : 0});
}

// cu_seqlens, an entry to a lane. Nothing waits for it until `leg` is asked for.
struct Offsets {
  Offset own;
  DEVICE Offsets(const Arguments& args, u32 lane) : own(load_offset(args, min(lane, u32(args.sequences)))) {}
  DEVICE Leg leg(const Arguments& args, u32 team, u32 lane) const {
    const int start = clamped(args, own);
    const Span span = between(start, __shfl_sync(ALL_LANES, start, min(lane + 1, 31u)));
    const u32 longest = 31 - __reduce_max_sync(ALL_LANES, span.length * 32 + 31 - lane) % 32;
    const u32 holder = team == u32(args.sequences) ? longest : team;
    const Span whole = {__shfl_sync(ALL_LANES, start, holder), __shfl_sync(ALL_LANES, span.length, holder)};
    return Leg(args, team, longest, whole);
  }
};
