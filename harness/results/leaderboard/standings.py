"""A leaderboard as data."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from harness.results.store.records import StoredResult
from harness.schema.definition import Definition
from harness.schema.workload import Workload

# Only a complete row has a rank. A failed one scores 0, and the rest have no score.
RowStatus = Literal["complete", "failed", "partial", "stale", "custom"]


class Testbed(NamedTuple):
    """Times are comparable only within one of these."""

    origin: str  # "measured" or "imported"
    hardware: str
    timer: str | None

    def __str__(self) -> str:
        timers = {"wall-clock": "CPU wall clock, no guide to speed on a GPU", None: "timer not recorded"}
        origin = "measured here" if self.origin == "measured" else "imported"
        return f"{self.hardware} · {timers.get(self.timer, f'{self.timer} timer')} · {origin}"


@dataclass(eq=False)
class Row:
    """One version of a solution on one testbed. Workloads are keyed by their position in the dataset."""

    name: str
    digest: str  # empty for an imported row: a trace names its solution and no more
    author: str | None
    solution_id: int
    custom: str  # how its settings differ from the contest's
    cells: dict[int, StoredResult] = field(default_factory=dict)  # the result that counts
    times: dict[int, float] = field(default_factory=dict)  # of those that passed, in ms
    stale: list[StoredResult] = field(default_factory=list)  # with no current result in their place
    outdated: dict[int, str] = field(default_factory=dict)  # cells that must be judged again, and why
    edge_failures: int = 0
    newest: int = 0  # the id of its last result
    was_baseline: bool = False
    strict: bool = True  # whether our own judge saw every workload that counts
    status: RowStatus = "partial"
    rank: int | None = None
    tie: bool = False
    score: float | None = None
    provisional_score: float | None = None  # the same mean, over whatever an unranked row covers
    noise: float | None = None
    geomean: float | None = None
    mean_latency_ms: float | None = None
    tflop_s: float | None = None  # on its largest workload, if arithmetic is the bound there
    passed: int = 0
    failures: list[int] = field(default_factory=list)
    verdict: str | None = None
    official: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def covered(self) -> int:
        return self.passed + len(self.failures)

    @property
    def identity(self) -> dict[str, Any]:
        return {"solution": self.name, "digest": self.digest or None}

    @property
    def label(self) -> str:
        return f"{self.name}@{self.digest[:8]}" if self.digest else self.name


@dataclass(frozen=True)
class Denominator:
    """The time that each of a row's times is divided into."""

    kind: Literal["contest-baseline", "baseline", "reference", "fastest"]
    row: Row | None  # the baseline's
    latency_ms: dict[int, float]

    @property
    def name(self) -> str | None:
        return self.row.name if self.row else None

    def __str__(self) -> str:
        return {
            "contest-baseline": f"the contest's baseline, {self.name}",
            "baseline": f"the baseline {self.name}",
            "reference": "the reference",
            "fastest": "the fastest time on each workload",
        }[self.kind]


@dataclass
class Board:
    definition: Definition
    workloads: list[Workload]
    testbed: Testbed
    denominator: Denominator
    rows: list[Row]
    notes: list[str]


@dataclass
class TrackRow:
    entrant: str  # the author; the solution's name where a trace leaves the author unknown
    kernels: dict[str, Row]  # the entrant's best for each definition that it entered
    score: float | None
    noise: float | None
    rank: int | None = None
    tie: bool = False


@dataclass
class TrackBoard:
    track: str
    testbed: Testbed
    denominators: dict[str, Denominator | None]  # for each of the track's definitions
    rows: list[TrackRow]


class Unmeasured(NamedTuple):
    name: str
    definition: str
    author: str
    digest: str


@dataclass
class Leaderboard:
    dataset: str
    revision: str | None
    boards: list[Board]
    tracks: list[TrackBoard]
    unmeasured: list[Unmeasured]
    notes: list[str]
