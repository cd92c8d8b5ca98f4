// Gated DeltaNet prefill for up to 256 tokens, whose time goes to getting started.
//
// A block takes 16 or 32 rows of one head's state through one leg, and has a stage for each of its chunks.
// Four pairs of warps each fetch and prepare every fourth chunk. Four warps compute the gates meanwhile, and then
// scan. There is no plan, and no TMA, which takes a microsecond to start.
#include "legs.cuh"
#include "prepare.cuh"
#include "scan.cuh"

static_assert(THREADS == 384 && SHARED_BYTES >= RING_BYTES);

constexpr u32 PAIRS = 4;
// Named barriers: one in which a pair gets its turn, and two for each pair alone; two that wait for the barriers' set-up.
constexpr u32 IN_TURN = 0, LANDED = PAIRS, INVERTED = 2 * PAIRS, FEEDING = 3 * PAIRS, SCANNING = FEEDING + 1;

// No stage is used twice here, so its barriers have other work. `fetched` says that the tensor cores may read
// its tokens, and that its factors are there; this one, that its gates are where its first mixer will be.
DEVICE u32 gated(Stage stage) { return stage.stored; }
DEVICE u32 gates_at(Stage stage, u32 lane) { return stage.tiles + TO_STATE + 4 * lane; }

// A head's blocks call its first tokens into the L2 cache, before any knows its own or has their addresses.
DEVICE void prefetch_tokens(const Arguments& args) {
  const Share share(blockIdx.x, 0);
  const u32 token = blockIdx.x / HEADS + threadIdx.x / 4 * (gridDim.x / HEADS), channel = threadIdx.x % 4 * 32;
  if (token >= u32(args.tokens)) return;
  prefetch(args.k + token * K.outer + share.key_head() * K.head + channel);
  prefetch(args.q + token * Q.outer + share.query_head() * Q.head + channel);
  prefetch(args.v + token * V.outer + share.value_head() * V.head + channel);
  if (channel == 0 && args.sequences > 1) {
    if (DECAY != Decay::none) prefetch(args.g + token * G.outer + share.head * G.head);
    if (STRENGTH != Strength::one) prefetch(args.beta + token * BETA.outer + share.head * BETA.head);
  }
}

// One warp of a pair fetches a chunk's keys, and the other, which has time to spare, its queries and values.
// Rows past the leg's end are zero.
DEVICE void fetch_chunk(const Arguments& args, Share share, Leg leg, u32 chunk, bool keys, u32 lane) {
  const Span tokens = after_chunks(leg.tokens, chunk);
  const u32 tiles = stage_at(chunk).tiles;
  const u32 row = lane / 8, piece = lane % 8, place = piece_at(tiles + (keys ? KEYS : QUERIES), row, piece);
  const i64 stride = keys ? K.outer : Q.outer;
  const Element* source = keys ? args.k + share.key_head() * K.head : args.q + share.query_head() * Q.head;
  source += (tokens.start + row) * stride + 8 * piece;
  if (keys || chunk >= leg.silent_chunks) {
#pragma unroll
    for (int down = 0; down < CHUNK; down += 4)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        start_copy(beyond(place, down, 8 * half), source + down * stride + 64 * half, int(row) + down < tokens.length);
  }
#pragma unroll
  for (int down = 0; down < CHUNK && !keys; down += 8) {
    const u32 token = down + lane / 4, channel = lane % 4 * 8;
    const Element* values = args.v + (tokens.start + token) * V.outer + share.value_head() * V.head + share.first_row;
    const bool live = int(token) < tokens.length && channel < share.rows;
    start_copy(piece_at(tiles + VALUES, token, lane % 4), values + channel, live);
  }
  commit_copies();
}

// The warp with the keys inverts, and leaves the inverse for its partner where that one's mixer will be.
DEVICE void prepare_in_pair(Stage stage, float scale, u32 pair, bool keys, bool silent, u32 lane) {
  auto get_gates = [&] {
    await_barrier(gated(stage), 0);
    const u32 place = gates_at(stage, lane);
    return Gates{__uint_as_float(load_word(place)), __uint_as_float(load_word(place + 128))};
  };
  auto inverse_at = [&](int row) { return stage.tiles + TO_OUTPUT + (32 * row + lane) * sizeof(Quad); };
  auto await_inverse = [&] {
    if constexpr (WGMMA) fence_async();
    bar_sync(INVERTED + pair, 64);
    arrive(stage.fetched);
  };
  if (keys) {
    prepare_chunk<Part::state>(stage, scale, lane, get_gates, [&](Blocks& blocks) {
#pragma unroll
      for (int i = 0; i < 4; ++i) store_quad(inverse_at(i), {blocks[i][0], blocks[i][1], blocks[i][2], blocks[i][3]});
      bar_sync(INVERTED + pair, 64);
    });
  } else if (silent) {
    store_factors(stage, get_gates().running, inverse_norm(stage.tiles + KEYS, lane), 0.0f, lane);
    await_inverse();
  } else {
    prepare_chunk<Part::outputs>(stage, scale, lane, get_gates, [&](Blocks& blocks) {
      await_inverse();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Quad row = load_quad(inverse_at(i));
#pragma unroll
        for (int j = 0; j < 4; ++j) blocks[i][j] = row.word[j];
      }
      __syncwarp();
    });
  }
  if constexpr (WGMMA) fence_async();
  arrive(stage.ready);
}

DEVICE void set_up_barriers() {
  if (elected())
#pragma unroll
    for (u32 index = 0; index < STAGES; ++index) {
      const Stage stage = stage_at(index);
      init_barrier(gated(stage), 32), init_barrier(stage.fetched, 32), init_barrier(stage.ready, 64);
    }
  __syncwarp();
  bar_arrive(SCANNING, 32 * (SCAN_WARPS + 1));
}

DEVICE void feed_leg(const Arguments& args, Share share, u32 team, u32 pair, bool keys, u32 lane) {
  shrink_registers<152>();
  if (pair == PAIRS - 1 && !keys) set_up_barriers();  // This warp's turn to fetch comes last.
  const Offsets offsets(args, lane);
  Leg leg = likely_leg(args, team);
  if (args.sequences > 1) leg = offsets.leg(args, team, lane);
  u32 chunk = pair;
  auto has_chunk = [&] { return int(chunk * CHUNK) < leg.tokens.length; };
  auto fetch = [&] { fetch_chunk(args, share, leg, chunk, keys, lane); };
  // Chunks arrive in their order. The first pair is on the longest path, so it waits for no other's fetch.
  if (pair > 0) bar_sync(FEEDING, 64 * PAIRS);
  if (pair > 1) bar_sync(IN_TURN + pair, 128);
  if (has_chunk()) fetch();
  if (pair == 0) bar_sync(FEEDING, 64 * PAIRS);
  else if (pair + 1 < PAIRS) bar_arrive(IN_TURN + pair + 1, 128);

  const Leg actual = args.sequences > 1 ? leg : offsets.leg(args, team, lane);
#pragma unroll 1
  while (has_chunk()) {
    await_committed();
    if (actual.tokens != leg.tokens) {
      leg = actual;
    } else {
      bar_sync(LANDED + pair, 64);
      prepare_in_pair(stage_at(chunk), args.scale, pair, keys, chunk < leg.silent_chunks, lane);
      chunk += PAIRS;
    }
    if (has_chunk()) fetch();
  }
}

DEVICE void publish_gates(Stage stage, Gates gates, u32 lane) {
  store_word(gates_at(stage, lane), __float_as_uint(gates.running));
  store_word(gates_at(stage, lane) + 128, __float_as_uint(gates.strength));
  arrive(gated(stage));
}

DEVICE void scan_leg(const Arguments& args, Share share, u32 team, u32 warp, u32 lane) {
  // These loads take one trip to memory together, as long as none is used before the barrier.
  const Offsets offsets(args, lane);
  prefetch_tokens(args);
  const HeadGates head(args, share.head);
  const Span guess = likely_span(args);
  auto load_gates = [&](Span tokens, u32 chunk) {
    return TokenGates(args, share.head, after_chunks(tokens, chunk), lane);
  };
  TokenGates token = load_gates(guess, warp), later = load_gates(guess, SCAN_WARPS + warp);
  // The state is loaded after the gates, which would wait for it. Each lane calls a quarter of its row to L2.
  const Rows rows(share, warp, lane);
  const i64 likely = read_slot(args, likely_leg(args, team).sequence);
  if (rows.exist && likely >= 0) prefetch(rows.in(args.source, SOURCE, likely) - rows.column + lane % 4 * 32);
  bar_sync(SCANNING, 32 * (SCAN_WARPS + 1));

  const Leg leg = offsets.leg(args, team, lane);
  const Span tokens = leg.tokens;
  // The guess holds for a leg that ends sooner, if it ends with a whole chunk.
  const Span guessed = {0, min(guess.length, int(chunks_in(tokens.length) * CHUNK))};
  if (tokens != guessed) token = load_gates(tokens, warp), later = load_gates(tokens, SCAN_WARPS + warp);
  const i64 read = read_slot(args, leg.sequence), write = leg.is_last ? write_slot(args, leg.sequence) : -1;
#pragma unroll 1
  for (u32 chunk = warp; int(chunk * CHUNK) < tokens.length; chunk += SCAN_WARPS) {
    publish_gates(stage_at(chunk), gates_of(head, token, lane), lane);
    token = later;
  }
  grow_registers<200>();
  if (!WGMMA && !rows.exist) return;
  State state;
  read_source(args, state, rows, read);

  Cursor cursor;
  scan_chunks<false>(args, state, rows, cursor, {tokens.start, int(leg.silent_chunks * CHUNK)}, warp, lane);
  scan_tokens(args, state, rows, cursor, leg.sequence, after_chunks(tokens, leg.silent_chunks), warp, lane);
  write_target(args, state, rows, write, tokens.length == 0);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gdn_prefill(const __grid_constant__ Arguments args) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const Share share(blockIdx.x, args.split);
  const u32 team = (blockIdx.x >> args.split) / HEADS;
  // Warps four apart share a scheduler, so the two of a pair are two or six apart.
  if (warp < SCAN_WARPS) scan_leg(args, share, team, warp, lane);
  else feed_leg(args, share, team, (warp + warp / 8 * 2) % PAIRS, warp < 8, lane);
}
