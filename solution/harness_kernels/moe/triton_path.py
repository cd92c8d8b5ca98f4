"""The portable path of the MoE: one launch, whose programs draw their work by ticket.

The first tickets route some tokens each, and list each local expert's pairs. The lists are cut into row tiles
of ROWS pairs, and each goes through three stages in a slot of scratch memory: its tokens are gathered, the
first product and SwiGLU turn them into `inner`, and the second product adds that to the output. Tickets take
as many row tiles as there are slots through one stage after another, and then the next as many.

A program waits only for earlier tickets, which running programs hold, so any number of them may be resident.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..common import gpus
from ..common.counters import arrives_last, await_count, count_up, counters_on, draw
from ..common.indexing import padded
from .job import BLOCK, Job
from .triton_routing import route
from .triton_stages import add_share, gather, multiply, swiglu

_BLOCK = tl.constexpr(BLOCK)
_MOST_SLOTS = tl.constexpr(64)
_GATHERED = tl.constexpr(32)  # rows, for one ticket

# Among the counters: after these come the lengths of the lists, the tickets done in each slot, and the row
# tiles that have added to each column of the output.
_TICKETS, _ROUTED, _LEFT, _LENGTHS = map(tl.constexpr, (0, 32, 64, 96))
_SPACING = tl.constexpr(8)  # of lengths and of slots, so that their atomics do not queue


@triton.jit
def _list_pairs(
    token, experts, weights,  # [N], and their choices as `route` gives them, but by local number
    counters, lists, list_weights, output, tokens,
    H: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr,
):  # fmt: skip
    """An entry is twice the token, plus one unless this is its first expert. Tokens with none get zeros."""
    live = (token < tokens)[:, None] & (tl.arange(0, experts.shape[1]) < TOP_K)[None, :]
    local = live & (experts >= 0) & (experts < LOCAL)
    position = tl.atomic_add(counters + _LENGTHS + experts * _SPACING, 1, local, sem="relaxed")
    # After the atomic, or Triton 3.6 may reuse that one's change of layout before it is made.
    first = tl.min(tl.where(local, experts, LOCAL), 1, keep_dims=True)
    place = experts.to(tl.int64) * tokens + position
    tl.store(lists + place, 2 * token[:, None] + (experts != first), local)
    tl.store(list_weights + place, weights, local)
    rows = output + token.to(tl.int64)[:, None] * H + tl.arange(0, _BLOCK)[None, :]
    for block in range(H // _BLOCK):
        tl.store(rows + block * _BLOCK, 0.0, (token < tokens)[:, None] & (first == LOCAL))


@triton.jit(do_not_specialize=["tokens", "first_expert", "slots"])
def moe_portable(
    logits, bias,  # [T, GROUPS * GROUP], [GROUPS * GROUP]
    x, x_scale,  # [T, H] e4m3, [H / 128, T]
    w1, w1_scale,  # a descriptor of [LOCAL * 2 INNER, H] e4m3, [LOCAL * 2 INNER / 128, H / 128]
    w2, w2_scale,  # a descriptor of [LOCAL * H, INNER] e4m3, [LOCAL * H / 128, INNER / 128]
    output,  # [T, H] bf16
    counters,
    lists, list_weights,  # [LOCAL, T] int32 and fp32, in no order
    gathered, gathered_boxes, gathered_scale,  # [slots * ROWS, H] e4m3, a descriptor, [slots, H / 128, ROWS]
    inner, inner_boxes, inner_scale,  # the same, of INNER channels
    tokens, first_expert, factor, slots,
    H: tl.constexpr, INNER: tl.constexpr, LOCAL: tl.constexpr,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, KEPT: tl.constexpr, TOP_K: tl.constexpr,
    ROUTED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """output = sum over a token's local experts of weight * w2 (up * silu(gate)), where up, gate = w1 x."""
    H_BLOCKS: tl.constexpr = H // _BLOCK
    # A row tile's tickets in each stage. Those of a product take two blocks of weight rows.
    GATHERS: tl.constexpr = ROWS // _GATHERED
    UPS: tl.constexpr = INNER // _BLOCK
    DOWNS: tl.constexpr = (H_BLOCKS + 1) // 2
    EACH: tl.constexpr = GATHERS + UPS + DOWNS
    SLOTS_AT: tl.constexpr = _LENGTHS + LOCAL * _SPACING
    summed = counters + SLOTS_AT + _MOST_SLOTS * _SPACING

    ticket, routings = draw(counters + _TICKETS), tl.cdiv(tokens, ROUTED)
    while ticket < routings:
        token = ticket * ROUTED + tl.arange(0, ROUTED)
        experts, weights = route(logits, bias, tl.minimum(token, tokens - 1), GROUPS, GROUP, KEPT, TOP_K)
        experts, weights = experts - first_expert, weights * factor
        _list_pairs(token, experts, weights, counters, lists, list_weights, output, tokens, H, TOP_K, LOCAL)
        count_up(counters + _ROUTED)
        ticket = draw(counters + _TICKETS)
    await_count(counters + _ROUTED, routings)
    each = tl.arange(0, padded(LOCAL))
    loads = tl.load(counters + _LENGTHS + each * _SPACING, each < LOCAL, 0)
    heights = (loads + ROWS - 1) // ROWS
    ends, row_tiles = tl.cumsum(heights, 0), tl.sum(heights)

    ticket -= routings
    while ticket < row_tiles * EACH:
        turn, index = ticket // (slots * EACH), ticket % (slots * EACH)
        used = tl.minimum(slots, row_tiles - turn * slots)
        # The row tile's tickets in the stages before this one.
        before = tl.where(
            index < used * GATHERS, 0, tl.where(index < used * (GATHERS + UPS), GATHERS, GATHERS + UPS)
        )
        parts = tl.where(before == 0, GATHERS, tl.where(before == GATHERS, UPS, DOWNS))
        slot, part = (index - used * before) // parts, (index - used * before) % parts

        row_tile = turn * slots + slot
        expert, earlier = tl.sum((ends <= row_tile).to(tl.int32)), tl.max(tl.where(ends <= row_tile, ends, 0))
        rows = tl.sum(tl.where(each == expert, loads, 0)) - (row_tile - earlier) * ROWS
        first = expert.to(tl.int64) * tokens + (row_tile - earlier) * ROWS
        done = counters + SLOTS_AT + slot * _SPACING
        await_count(done, turn * EACH + before)

        row, channel = tl.arange(0, ROWS), tl.arange(0, _BLOCK)[None, :]
        if before == 0:
            own = part * _GATHERED + tl.arange(0, _GATHERED)
            target = gathered + (slot * ROWS + part * _GATHERED).to(tl.int64) * H
            scales = gathered_scale + slot * (H_BLOCKS * ROWS) + part * _GATHERED
            source = tl.load(lists + first + own, own < rows, 0) // 2
            gather(x, x_scale, source, own < rows, tokens, target, scales, H, ROWS)
        elif before == GATHERS:
            left = 2 * expert * UPS + part
            right = left + UPS
            up, gate = multiply(
                gathered_boxes, gathered_scale, slot, w1, w1_scale, left, right, H_BLOCKS, ROWS
            )
            weight = tl.load(list_weights + first + row, row < rows, 0.0)
            rounded, unit = swiglu(up, gate)
            pair = (slot * ROWS + row[:, None]).to(tl.int64)
            tl.store(inner + pair * INNER + part * _BLOCK + channel, rounded)
            tl.store(inner_scale + (slot * UPS + part) * ROWS + row, unit * weight)
        else:
            left = expert * H_BLOCKS + 2 * part
            right = expert * H_BLOCKS + tl.minimum(2 * part + 1, H_BLOCKS - 1)
            one, other = multiply(inner_boxes, inner_scale, slot, w2, w2_scale, left, right, UPS, ROWS)
            live = (row < rows)[:, None]
            entry = tl.load(lists + first + row[:, None], live, 0)
            # Experts add to a column in turn, so that every call gives the same bits.
            await_count(summed + part, earlier)
            targets = output + (entry // 2).to(tl.int64) * H + 2 * part * _BLOCK + channel
            add_share(targets, one, live, entry % 2 == 1)
            if H_BLOCKS % 2 == 0 or left != right:
                add_share(targets + _BLOCK, other, live, entry % 2 == 1)
            count_up(summed + part)
        count_up(done)
        ticket = draw(counters + _TICKETS) - routings

    # The last program to leave has no one left to count for.
    if arrives_last(counters + _LEFT, tl.num_programs(0)):
        for start in range(0, SLOTS_AT + _MOST_SLOTS * _SPACING + DOWNS, _BLOCK):
            tl.store(counters + start + tl.arange(0, _BLOCK), 0)


class Tiling(NamedTuple):
    routed: int  # tokens, for one ticket
    rows: int
    stages: int
    slots: int


def choose_tiling(job: Job, gpu: gpus.Gpu) -> Tiling:
    """By the load that even routing gives an expert, and by what shared memory holds."""
    many = job.tokens * job.sizes.top_k > 64 * job.sizes.experts and gpu.paths.shared_kib > 200
    routed, rows = (32, 128) if many else (8, 64)
    stages = (gpu.paths.shared_kib - 2) * 1024 // ((rows + 2 * BLOCK) * BLOCK)
    most_tiles = job.most_pairs // rows + min(job.sizes.local_experts, job.most_pairs)
    return Tiling(routed, rows, stages, min(most_tiles, _MOST_SLOTS.value))


def launch(job: Job) -> None:
    hidden, intermediate, experts, local, groups, kept, top_k = job.sizes
    gpu, new = gpus.gpu_of(job.x.device), job.w1_scale.new_empty
    routed, rows, stages, slots = choose_tiling(job, gpu)
    lists, list_weights = new((local, job.tokens), dtype=torch.int32), new((local, job.tokens))

    def in_slots(channels: int) -> tuple[torch.Tensor, TensorDescriptor, torch.Tensor]:
        values = job.x.new_empty((slots * rows, channels))
        return values, TensorDescriptor.from_tensor(values, [rows, BLOCK]), new(values.numel() // BLOCK)

    w1, w2 = (TensorDescriptor.from_tensor(w.flatten(0, 1), [BLOCK, BLOCK]) for w in (job.w1, job.w2))
    with torch.cuda.device_of(job.x):
        moe_portable[(gpu.multiprocessors,)](
            job.logits, job.bias, job.x, job.x_scale, w1, job.w1_scale, w2, job.w2_scale, job.output,
            counters_on(job.x.device), lists, list_weights, *in_slots(hidden), *in_slots(intermediate),
            job.tokens, job.first_expert, job.factor, slots,
            hidden, intermediate, local, groups, experts // groups, kept, top_k, routed, rows,
            num_warps=8, num_stages=stages,
        )  # fmt: skip
