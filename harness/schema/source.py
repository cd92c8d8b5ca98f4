"""A solution given as text."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Source:
    """Python or Triton code that defines `function`. With no `definition`, it is for those selected."""

    text: str
    _: KW_ONLY
    definition: str | None = None
    name: str = "kernel"
    function: str = "run"


# What a Bench takes as a solution: whatever the command line does, a Source, or a function.
Named = str | os.PathLike[str] | Source | Callable[..., object]
