// Shares out the work of the long kernel by the sequences' lengths, which only the device knows.
//
// A team has a block for each share of each head, and the grid has `teams` of them for each `page` of
// sequences. One warp of every block works out the same plan, and lists its own team's items for the others.
#pragma once
#include "layout.cuh"

enum class Origin : u8 { source, zero, identity, joined };
enum class Ending : u8 { target, nowhere, summary, transfer };

struct alignas(16) Item {
  Span tokens;
  u32 silent_chunks;  // So many at its start have no outputs.
  u8 sequence;        // within the page
  u8 slot;            // of `summaries`: the one to write, or the first to join
  u8 joins;
  Origin origin : 4;
  Ending ending : 4;
};

// The items, up to one of negative length, and for each a barrier that says that it is there.
constexpr u32 MOST_ITEMS = 24;
constexpr u32 ITEMS = RING_BYTES, LISTED = ITEMS + (MOST_ITEMS + 1) * sizeof(Item);
constexpr u32 PLAN_END = LISTED + (MOST_ITEMS + 1) * 8;

template <class Visit> DEVICE void for_items(Visit visit) {
#pragma unroll 1
  for (u32 index = 0;; ++index) {
    await_barrier(shared_base() + LISTED + 8 * index, 0);
    const Item item = __builtin_bit_cast(Item, load_quad(shared_base() + ITEMS + index * sizeof(Item)));
    if (item.tokens.length < 0) return;
    visit(item);
  }
}

struct List {
  u32 count = 0;
  // All lanes call this, and the one that `knows` the item writes it.
  DEVICE void add(Item item, bool knows) {
    if (knows) {
      store_quad(shared_base() + ITEMS + count * sizeof(Item), __builtin_bit_cast(Quad, item));
      arrive(shared_base() + LISTED + 8 * count);
    }
    ++count;
  }
};

DEVICE u32 sequence_of(const Arguments& args, Item item) { return blockIdx.y * args.page + item.sequence; }

DEVICE u32 sequences_in_page(const Arguments& args) {
  return min(args.page, args.sequences - int(blockIdx.y) * args.page);
}

// The page's sequences `lane` and 32 + `lane`, or empty ones past its end.
struct PageOffsets {
  Offset bounds[2][2] = {};
  DEVICE void load(const Arguments& args, u32 lane) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int end = 0; end < 2; ++end)
        if (32 * i + lane < sequences_in_page(args))
          bounds[i][end] = load_offset(args, blockIdx.y * args.page + 32 * i + lane + end);
  }
  DEVICE Span span(const Arguments& args, int i) const {
    return between(clamped(args, bounds[i][0]), clamped(args, bounds[i][1]));
  }
};

// Reading and writing a state takes about as long as this many chunks.
constexpr u32 ITEM_COST = 5;
constexpr int MOST_LEGS = 4;

// Gives up to 64 sequences, longest first, each to the team with the least work so far.
//
// A scan is faster when it writes no outputs. So a sequence with several teams' share of the work becomes a
// relay: for each further leg a team repeats it silently, runs ahead, and writes the last of the outputs. The
// last leg takes `tail` / 256 of what the one before would have written, and earlier ones a quarter more.
DEVICE void deal_sequences(const Arguments& args, List& list, u32 team, const Span (&spans)[2], u32 lane) {
  const u32 count = sequences_in_page(args), teams = args.teams;
  u32 keys[2];  // Sorts by length, and names the sequence.
#pragma unroll
  for (int i = 0; i < 2; ++i)
    keys[i] = 32 * i + lane < count ? (chunks_in(spans[i].length) + 1) * 64 + 32 * i + lane : 0;
  const float total = __reduce_add_sync(ALL_LANES, chunks_in(spans[0].length) + chunks_in(spans[1].length));
  // A little is added, so that short companions do not cost a long sequence a leg.
  const float shares_per_chunk = 1.07f * teams * fast_inverse(fmaxf(total, 1.0f));
  u32 work = 0, items = 0;  // of team `lane`
  u32 dealt = 0;
#pragma unroll 1
  for (u32 rank = 0; rank < count; ++rank) {
    const u32 key = __reduce_max_sync(ALL_LANES, max(keys[0], keys[1])), sequence = key % 64, chunks = key / 64 - 1;
#pragma unroll
    for (int i = 0; i < 2; ++i) keys[i] = keys[i] == key ? 0 : keys[i];
    int legs = min(min(int(chunks * shares_per_chunk), int(teams - dealt)), MOST_LEGS);
    u32 left = chunks, cost = 0;
    do {
      const u32 tail = legs < 2 ? 0 : left * (legs == 2 ? args.tail : args.tail * 5 / 4) / 256;
      if (cost == 0) cost = chunks - tail + ITEM_COST;
      const bool has_room = lane < teams && items < MOST_ITEMS;
      const u32 taker = __reduce_min_sync(ALL_LANES, has_room ? min(work, 1u << 26) * 32 + lane : ~0u) % 32;
      if (lane == taker) work += cost, ++items;
      if (taker == team) {
        const Span span = sequence < 32 ? spans[0] : spans[1];
        Item item = {span, chunks - left, u8(sequence), 0, 0, Origin::source, Ending::target};
        if (tail > 0) item.tokens.length = (chunks - tail) * CHUNK, item.ending = Ending::nowhere;
        list.add(item, lane == sequence % 32);
      }
      left = tail, --legs, ++dealt;
    } while (left > 0);
  }
}

// The last segment joins all before it in turn, so more would cost more than they save.
constexpr u32 MOST_SEGMENTS = 8;
// The first segment's length, in 16ths of the others'. It writes outputs while the middle ones run silently.
constexpr u32 FIRST_SEGMENT = 11;

// Cuts a few long sequences into segments, as short as there are teams for, and scans those side by side.
// In phase 1 a team scans each first segment, and two find what each middle one does to a state. In phase 2,
// the next launch, a team takes each later segment, or each sequence that was not cut. Needs 3 teams a sequence.
DEVICE void cut_sequences(const Arguments& args, List& list, u32 team, Span span, u32 lane) {
  const u32 chunks = chunks_in(span.length), longest = max(__reduce_max_sync(ALL_LANES, chunks), 1u);
  const u32 teams = args.teams;
  u32 size, first, segments, early, late;
#pragma unroll 1
  for (u32 most = min((teams + 3) / 2, MOST_SEGMENTS);; --most) {
    size = divide_up(16 * longest, 16 * (most - 1) + FIRST_SEGMENT);
    first = chunks > size ? divide_up(FIRST_SEGMENT * size, 16) : chunks;
    segments = 1 + divide_up(chunks - first, size);
    early = segments > 1 ? 2 * segments - 3 : 0;
    late = segments > 1 ? segments - 1 : lane < u32(args.sequences);
    if (__reduce_add_sync(ALL_LANES, early) <= teams && __reduce_add_sync(ALL_LANES, late) <= teams) break;
  }
  const u32 first_slot = running_sum(early, lane) - early;
  const u32 place = team - (args.phase == 1 ? first_slot : running_sum(late, lane) - late);
  const bool knows = place < (args.phase == 1 ? early : late);
  if (__reduce_max_sync(ALL_LANES, u32(knows)) == 0) return;

  const u32 segment = !knows || segments < 2 ? 0 : args.phase == 1 ? (place + 1) / 2 : place + 1;
  const u32 before = segment == 0 ? 0 : first + (segment - 1) * size;
  Item item = {after_chunks(span, before), 0, u8(lane), u8(team), 0, Origin::source, Ending::target};
  item.tokens.length = min(item.tokens.length, int((segment == 0 ? first : size) * CHUNK));
  if (args.phase == 1) {
    item.ending = place > 0 && place % 2 == 0 ? Ending::transfer : Ending::summary;
    if (place > 0) item.origin = place % 2 ? Origin::zero : Origin::identity, item.silent_chunks = size;
  } else if (segment > 0) {
    item.origin = Origin::joined, item.slot = first_slot, item.joins = place;
    if (segment + 1 < segments) item.ending = Ending::nowhere;
  }
  list.add(item, knows);
}
