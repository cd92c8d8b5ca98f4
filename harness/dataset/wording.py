"""Sizes and signatures in few words."""

from collections.abc import Iterable, Mapping

from harness.schema.definition import TensorSpec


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


def type_of(spec: TensorSpec) -> str:
    return spec.dtype if spec.shape is None else f"{spec.dtype}[{', '.join(spec.shape)}]"


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last
