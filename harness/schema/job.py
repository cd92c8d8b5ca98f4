"""A unit of work as plain data, so that it runs the same here and on a cluster."""

from datetime import UTC, datetime
from typing import Literal

from harness.schema import MOST_ENTRANTS as MOST_ENTRANTS
from harness.schema.definition import Definition
from harness.schema.permissions import Permissions
from harness.schema.result import (
    JUDGE_VERSION,
    Digests,
    Environment,
    Outcome,
    ReferenceReport,
    Result,
    checks_in,
)
from harness.schema.settings import Record, Settings
from harness.schema.solution import Solution
from harness.schema.workload import InputLayout, Workload

StopAt = Literal["never", "hang", "failure"]


class Job(Record):
    """One workload, with the solutions to judge on it. With no entrant, only the reference is judged."""

    definition: Definition
    workload: Workload
    settings: Settings
    solutions: list[Solution] = []
    baseline: Solution | None = None
    budget_s: float | None = None  # for further rounds beside the baseline; None asks for no interval
    max_slowdown: float | None = None  # a share of the baseline's time, which those rounds are to decide
    blobs: dict[str, str] = {}  # a path as the workload writes it -> the file on the worker's disk
    workload_digest: str = ""
    fault: str | None = None  # why the workload's tensors cannot be read; it is reported, not run
    edge_case: str | None = None  # the family makes the inputs; the workload only gives the axes
    resized: bool = False  # made by `--axis`: timed as any other, and scored no more than an edge case
    unscored: bool = False  # a task's test, or a problem under `--set`
    task: str = "judge"  # one of `referee.tasks`, or a command's own as "module:function"
    out_files: list[str] = []  # that it may leave, writing only in their folders
    tool: str | None = None  # "module:function" that runs the job under a tool, where the device is
    via: list[str] = []  # the flags that sent it to another machine, for the commands that repeat it
    hub: str | None = None  # a dataset from which that machine may fetch its tensors
    permissions: Permissions = Permissions()
    origins: dict[str, str] = {}  # by digest, a solution's path: its edits share compiled kernels
    per_head: bool = False  # describe each head of each token
    launch_prefix: list[str] = []  # a command, such as a profiler's, that starts each candidate's process
    launch_options: list[list[str]] = []  # more words of that command, for each entrant
    profiled: bool = False  # an instrumented call follows a warm-up, and lies in the profiler's range
    fresh_process: bool = False
    stop_at: StopAt = "never"  # after which a solution sits out the rest of its run
    time_reference: bool = False
    use_cache: bool = True
    compile_for: list[str] = []
    audit_seed: int | None = None  # an earlier audit's, to repeat it. No candidate's process is told it

    @property
    def entrants(self) -> list[Solution]:
        """The solutions, then the baseline."""
        return [*self.solutions, self.baseline] if self.baseline else list(self.solutions)

    @property
    def layouts(self) -> dict[str, InputLayout]:
        """By input."""
        return dict.fromkeys(self.workload.views, self.workload.layout) if self.workload.layout else {}

    @property
    def timed(self) -> bool:
        return self.workload.timed and not self.edge_case

    def prefix_of(self, entrant: int) -> list[str]:
        return self.launch_prefix + (self.launch_options[entrant] if self.launch_options else [])

    def unjudged(self, solution: Solution, reference: ReferenceReport, environment: Environment) -> Result:
        """A result that holds only the reference's verdict and findings."""
        return Result(
            solution=solution.name,
            definition=self.definition.name,
            workload=self.workload.uuid,
            axes=self.workload.axes,
            dtype=self.definition.dtype,
            layout=self.workload.layout,
            direction=self.definition.direction,
            verdict=reference.verdict,
            findings=reference.findings,
            role="baseline" if solution is self.baseline else "candidate",
            edge_case=self.workload.uuid if self.resized or self.unscored else self.edge_case,
            settings=self.settings,
            environment=environment,
            digests=self.digests(solution),
            judge_version=JUDGE_VERSION,
            checks=checks_in(self.settings, environment.device, self.compile_for),
            timestamp=datetime.now(UTC).isoformat(timespec="milliseconds"),
        )

    def abandoned(self, reference: ReferenceReport, environment: Environment) -> Outcome:
        """The outcome when no solution could be run."""
        results = [self.unjudged(solution, reference, environment) for solution in self.entrants]
        return Outcome(reference=reference, results=results)

    def digests(self, solution: Solution) -> Digests:
        return Digests(
            solution=solution.digest,
            definition=self.definition.digest,
            workload=self.workload_digest,
            settings=self.settings.digest,
        )
