// What a team of the short kernel does. Team n takes sequence n.
//
// A scan is faster when it writes no outputs. So one more team may repeat the longest sequence silently, run
// ahead, and write the last `tail` / 256 of its outputs and its state.
#pragma once
#include "layout.cuh"

struct Leg {
  u32 sequence;
  Span tokens;
  u32 silent_chunks;  // So many at its start have no outputs.
  bool is_last;

  DEVICE Leg(const Arguments& args, u32 team, u32 longest, Span whole) {
    const u32 chunks = chunks_in(whole.length), early = chunks - (chunks * args.tail + 64) / 256;
    const bool runs_ahead = team == u32(args.sequences);
    is_last = !((team == longest) & (args.teams > args.sequences));
    sequence = runs_ahead ? longest : team, silent_chunks = runs_ahead ? early : 0;
    tokens = {whole.start, min(whole.length, is_last ? whole.length : int(early * CHUNK))};
  }
};

// A lone sequence nearly always has all the tokens, so they can be asked for before cu_seqlens has arrived.
DEVICE Span likely_span(const Arguments& args) { return {0, args.sequences == 1 ? args.tokens : 0}; }
DEVICE Leg likely_leg(const Arguments& args, u32 team) { return Leg(args, team, 0, likely_span(args)); }

// cu_seqlens, a sequence to a lane. Nothing waits for it until `leg` is asked for.
struct Offsets {
  Offset start, end;
  DEVICE Offsets(const Arguments& args, u32 lane)
      : start(load_offset(args, min(lane, u32(args.sequences)))),
        end(load_offset(args, min(lane + 1, u32(args.sequences)))) {}
  DEVICE Leg leg(const Arguments& args, u32 team, u32 lane) const {
    const Span span = between(clamped(args, start), clamped(args, end));
    // A key sorts by length and holds the whole span, so that one exchange between lanes is enough.
    static_assert(STAGES * CHUNK < 1024, "a start must fit its ten bits");
    const u32 key = span.length << 16 | (31 - lane) << 10 | span.start;
    const u32 longest = __reduce_max_sync(ALL_LANES, key), own = __shfl_sync(ALL_LANES, key, team);
    const u32 chosen = team == u32(args.sequences) ? longest : own;
    return Leg(args, team, 31 - (longest >> 10 & 31), {int(chosen % 1024), int(chosen >> 16)});
  }
};
