"""A unit of work as plain data, so that it runs the same here and on a cluster."""

from typing import Literal

from harness.formats.definition import Definition
from harness.formats.settings import Record, Settings
from harness.formats.solution import Solution
from harness.formats.workload import Workload


class Job(Record):
    """One workload, with the solutions to judge on it. With none, only the reference is judged."""

    definition: Definition
    workload: Workload
    settings: Settings
    solutions: list[Solution] = []
    baseline: Solution | None = None
    blobs: dict[str, str] = {}  # a path as the workload writes it -> the file on the worker's disk
    workload_digest: str = ""
    fault: str | None = None  # why the workload's tensors cannot be read; it is reported, not run
    edge_case: str | None = None  # the family makes the inputs; the workload only gives the axes
    statistics: Literal["tokens", "heads"] | None = None  # describe the outputs and time nothing
    fresh_process: bool = False
    time_reference: bool = False
    use_cache: bool = True
    compile_for: list[str] = []

    @property
    def entrants(self) -> list[Solution]:
        """The solutions, then the baseline."""
        return [*self.solutions, self.baseline] if self.baseline else list(self.solutions)
