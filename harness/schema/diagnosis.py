"""What `debug` finds in a wrong output."""

from typing import Literal

from harness.schema.settings import Record

PatternCode = Literal[
    "scaled", "offset", "permuted", "tail", "one-slice", "after-boundary", "ignores-input", "precision"
]


class Pattern(Record):
    code: PatternCode
    message: str
    output: str
    unless_at: tuple[str, int] | None = None  # another fits as well, and this axis and size tell them apart


class ErrorMap(Record):
    """One output over two of its axes. A cell is a block of them, with all of the other axes."""

    output: str
    axes: tuple[str, str]  # down, across; the first is empty for an output with one axis
    sizes: tuple[int, int]
    errors: list[list[float]]  # root mean square, as a share of the token's or the state's own
    note: str  # how much is wrong, and what stands there


class Diagnosis(Record):
    patterns: list[Pattern] = []
    maps: list[ErrorMap] = []
