"""How big a workload is: the best guess at its running time that needs no run."""

import math
from collections.abc import Iterable, Mapping, Sequence

from harness.schema.definition import DTYPE_BYTES, Definition
from harness.schema.workload import Workload

Pair = tuple[Definition, Workload]

_QUICK_WORKLOADS = 4


def tensor_bytes(definition: Definition, workload: Workload) -> int:
    """Of all inputs and outputs. An axis that the workload forgot counts as 1."""
    sizes = definition.bind(workload.axes)
    return sum(
        math.prod(sizes.get(axis, 1) for axis in spec.shape or ()) * DTYPE_BYTES[spec.dtype]
        for spec in (*definition.inputs.values(), *definition.outputs.values())
    )


def span_sizes(pairs: Sequence[Pair]) -> list[Pair]:
    """A few workloads of each definition, from its smallest to its largest in about equal ratios."""
    chosen: list[Pair] = []
    for name in dict.fromkeys(definition.name for definition, _ in pairs):
        own = [pair for pair in pairs if pair[0].name == name]
        sizes = [max(tensor_bytes(*pair), 1) for pair in own]
        for step in range(min(_QUICK_WORKLOADS, len(own))):
            target = min(sizes) * (max(sizes) / min(sizes)) ** (step / (_QUICK_WORKLOADS - 1))
            unused = (i for i in range(len(own)) if own[i] not in chosen)
            chosen.append(own[min(unused, key=lambda i: max(sizes[i] / target, target / sizes[i]))])
    return chosen


def size_ranges(axes: Iterable[Mapping[str, int]]) -> dict[str, tuple[int, int]]:
    """The smallest and largest value of each axis."""
    ranges: dict[str, tuple[int, int]] = {}
    for sizes in axes:
        for name, size in sizes.items():
            low, high = ranges.get(name, (size, size))
            ranges[name] = min(low, size), max(high, size)
    return ranges


def span(bounds: tuple[int, int]) -> str:
    return str(bounds[0]) if bounds[0] == bounds[1] else f"{bounds[0]}..{bounds[1]}"
