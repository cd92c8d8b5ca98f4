"""An error that is confined to a part of the output, and fills that part."""

from itertools import pairwise

import torch
from torch import Tensor

from harness.judge.patterns.difference import Difference
from harness.schema.diagnosis import Pattern

_TILES = [2**power for power in range(2, 13)]
_CONTRAST = 4  # a wrong slice has this many times the error of any right one
_SUDDEN = 0.2  # of a region's usual error is there from its start, so that drift is no boundary
_FILLED = 0.6  # of a region's slices; a lost state is forgotten as it decays
_OFF = 0.1  # of its elements


def locate(d: Difference) -> Pattern | None:
    for axis in range(1 if d.ranked else d.y.ndim):
        if pattern := _by_tiles(d, axis) or _after_first(d, axis):
            return pattern
    return _one_slice(d)


def _by_tiles(d: Difference, axis: int) -> Pattern | None:
    """Tiles are counted from the start of each sequence."""
    name, size, profile = d.axes[axis], d.y.shape[axis], d.profile(axis)
    edges = [0, *(b for b in d.boundaries if axis == 0 and 0 < b < size), size]
    lengths = torch.tensor([end - start for start, end in pairwise(edges)], device=profile.device)
    position = torch.cat([torch.arange(int(length), device=profile.device) for length in lengths])
    length = lengths.repeat_interleave(lengths)
    ragged, longest = len(lengths) > 1, int(lengths.max())
    where = f"of each sequence along {name}" if ragged else f"along {name}"

    def holds(region: Tensor) -> bool:
        return _confined(d, axis, profile, region, starts=position == 0)

    tiles = [tile for tile in _TILES if tile < longest]
    tails = [tile for tile in tiles if holds(position >= length - length % tile)]
    start = next((tile for tile in tiles if holds(position >= tile)), None)
    if tails:
        tile = tails[-1]
        region = position >= length - length % tile
        if tile == _TILES[0] and int(region.sum()) == 1:
            return None  # one last row in four starts such a tile by chance
        span = "" if ragged else f" ({_span(size - size % tile, size)})"
        sizes = " or ".join(map(str, tails))
        message = f"only the last partial tile of {sizes} {where}{span} is wrong{_there(d, axis, region)}"
        unsure = name in d.varying and (start or int(region.sum()) == 1)
        return d.pattern("tail", message, (name, max(4 * tile, size - size % tile)) if unsure else None)
    if not ragged and not start:
        for tile in tiles:
            if size % tile == 0 and size > 2 * tile and holds(region := position >= size - tile):
                message = f"only the last tile of {tile} {where} ({_span(size - tile, size)}) is wrong"
                return d.pattern("tail", message + _there(d, axis, region))
        first = int((profile > d.settings.error_limit / 2).int().argmax())
        start = first if first % 16 == 0 and holds(position >= first) else None
    if start:
        message = f"the first {start} {where} are right, and what follows is wrong"
        return d.pattern("after-boundary", message + _there(d, axis, position >= start))
    return None


def _after_first(d: Difference, axis: int) -> Pattern | None:
    """Only the first sequence, or the first row of a batch, is right."""
    name, size, profile = d.axes[axis], d.y.shape[axis], d.profile(axis)
    if axis or name not in d.varying:
        return None
    start = d.boundaries[0] if d.boundaries else 1
    index = torch.arange(size, device=profile.device)
    if not _confined(d, axis, profile, index >= start, starts=index == start):
        return None
    first = f"the first sequence ({_span(0, start)})" if d.boundaries else "index 0"
    message = f"{first} along {name} is right, and what follows is wrong{_there(d, axis, index >= start)}"
    if size == 2 and not d.boundaries:  # as well the second row alone, or the last
        return d.pattern("one-slice", f"only {name} 1 is wrong{_there(d, axis, index == 1)}", (name, 5))
    return d.pattern("after-boundary", message)


def _one_slice(d: Difference) -> Pattern | None:
    """One head, row or column, or where several of those cross."""
    region, names = torch.ones_like(d.off), []
    for axis in range(1 if d.ranked else d.y.ndim):
        profile = d.profile(axis)
        if len(profile) > 1:
            (worst, second), (index, _) = (t.tolist() for t in profile.topk(2))
            if worst > _CONTRAST * second:
                region = region & _spread(d, axis, torch.arange(len(profile), device=region.device) == index)
                names.append(f"{d.axes[axis]} {index}")
    if not names or (int(region.sum()) == 1 and d.y.ndim > 1) or not _accounts(d, region):
        return None
    contents = d.contents(region)
    return d.pattern("one-slice", f"only {', '.join(names)} is wrong" + (f": {contents}" if contents else ""))


def _confined(d: Difference, axis: int, profile: Tensor, region: Tensor, starts: Tensor) -> bool:
    """Whether the slices in `region` are wrong from the first of each run, and the others right."""
    if region.all() or not region.any():
        return False
    wrong = profile > max(_CONTRAST * profile[~region].max().item(), d.settings.error_limit / 20)
    opening = region & (starts | ~region.roll(1))
    sudden = profile[opening].max() > _SUDDEN * profile[region].median()
    filled = sudden and wrong[opening].all() and wrong[region].float().mean() >= _FILLED
    return bool(filled) and _accounts(d, _spread(d, axis, region))


def _accounts(d: Difference, region: Tensor) -> bool:
    return (d.ranked or bool(d.off[region].float().mean() >= _OFF)) and d.passes(d.y.where(region, d.x))


def _spread(d: Difference, axis: int, along: Tensor) -> Tensor:
    return along.view([-1 if other == axis else 1 for other in range(d.y.ndim)]).expand_as(d.y)


def _there(d: Difference, axis: int, along: Tensor) -> str:
    contents = d.contents(_spread(d, axis, along))
    return f": {contents}" if contents else ""


def _span(start: int, end: int) -> str:
    return f"index {start}" if end == start + 1 else f"{start} to {end - 1}"
