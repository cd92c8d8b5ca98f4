"""Where jobs run: on this machine's devices, or on a Ray cluster."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from harness.schema.device import Device
    from harness.schema.job import Job
    from harness.schema.result import Outcome


class Backend(Protocol):
    """Serves any number of runs, one at a time."""

    @property
    def device(self) -> Device:
        """One of its devices, which are all of a kind."""

    @property
    def hardware(self) -> str | None:
        """The name that its results will carry, if that is known beforehand."""

    def start(self, spares: int) -> None:
        """Get ready for that many solutions, without waiting."""

    def run(
        self, jobs: Sequence[Job], deadline: float = math.inf
    ) -> Generator[tuple[Job, Outcome], None, None]:
        """Each job once, as it finishes. The deadline, or closing the generator, stops those in hand."""

    def close(self) -> None: ...
