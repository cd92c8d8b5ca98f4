// Every block routes all tokens for itself, which is quicker than hearing the result from another.
#pragma once
#include "routing.cuh"
#include "slices_layout.cuh"

// By all warps. `logits` are those of the warp's first token.
DEVICE void draft_pairs(Draft& draft, const Call& call, Run<Logit> logits, const Run<Bias>& bias) {
  for (u32 token = warp(); token < call.tokens; token += THREADS / 32) {
    const Run<Logit> next = load_run(call.logits + min(token + THREADS / 32, call.tokens - 1) * EXPERTS);
    const Choices choices = route_token(call, logits, bias);
    for (u32 left = choices.bits; left; left &= left - 1) {
      const u32 place = __ffs(left) - 1, expert = choices.first_local + place;
      float weight = 0.0f;
#pragma unroll
      for (u32 i = 0; i < RUN; ++i) weight = i == place ? choices.weights[i] : weight;
      atomicOr(&draft.members[expert][token / 32], 1u << token % 32);
      draft.pairs[atomicAdd(&draft.pair_count, 1)] = {u16(token), u16(expert), weight};
    }
    __syncwarp();
    logits = next;
  }
}

// How many tokens before `end` chose the expert.
DEVICE u32 members_before(const Draft& draft, u32 expert, u32 end) {
  u32 count = 0;
#pragma unroll
  for (u32 word = 0; word < MOST_TOKENS / 32; ++word) {
    const u32 bits = min(max(end, 32 * word) - 32 * word, 32u);
    count += __popc(draft.members[expert][word] & u32((1ull << bits) - 1));
  }
  return count;
}

// By one warp.
DEVICE void list_passes(Plan& plan, Draft& draft) {
  u32 before = 0;  // passes in the upper half, pairs in the lower
  for (u32 first = 0; first < LOCAL_EXPERTS; first += 32) {
    const u32 expert = first + lane();
    const u32 load = expert < LOCAL_EXPERTS ? members_before(draft, expert, MOST_TOKENS) : 0;
    const u32 own = divide_up(load, PASS) << 16 | load;
    u32 through = own;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, through, distance);
      through += lane() >= distance ? earlier : 0;
    }
    const u32 start = before + through - own, first_pair = start & 0xffff;
    if (load) draft.first_pair[expert] = first_pair;
#pragma unroll 1
    for (u32 done = 0, pass = start >> 16; done < load; done += PASS, ++pass)
      plan.passes[pass] = {u16(expert), u16(first_pair + done), u16(min(load - done, PASS))};
    before += __shfl_sync(ALL_LANES, through, 31);
  }
  if (lane() == 0) plan.pass_count = before >> 16;
}

// By the whole block.
DEVICE void make_plan(Shared& shared, const Call& call, const Run<Logit>& logits, const Run<Bias>& bias) {
  Draft& draft = shared.draft;
  for (u32 i = threadIdx.x; i < sizeof(draft.members) / 4; i += THREADS) (&draft.members[0][0])[i] = 0;
  if (threadIdx.x == 0) draft.pair_count = 0;
  __syncthreads();
  draft_pairs(draft, call, logits, bias);
  __syncthreads();
  if (warp() == 0) list_passes(shared.plan, draft);
  __syncthreads();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < draft.pair_count; i += THREADS) {
    const auto pair = draft.pairs[i];
    const u32 place = draft.first_pair[pair.expert] + members_before(draft, pair.expert, pair.token);
    shared.plan.tokens[place] = pair.token;
    shared.plan.weights[place] = pair.weight;
  }
  __syncthreads();
}
