"""What the store hands back for ranking."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field

from harness.schema.dependencies import Dependencies
from harness.schema.settings import Record, Settings


class Context(Record):
    """The provenance that many results share."""

    origin: Literal["measured", "imported"]
    hardware: str
    timer: str | None = None  # official traces name none, and a failure may have none
    device: str | None = None
    libs: dict[str, str] = Field(default_factory=dict)
    settings: Settings | None = None
    role: Literal["candidate", "baseline"] = "candidate"
    dataset: str | None = None  # for a trace, the file that it came from
    revision: str | None = None
    commit: str | None = None
    licence: str | None = None
    source: str | None = None  # the absolute path that named the solution, if one did
    judge_version: int = 0
    checks: list[str] = Field(default_factory=list)
    dependencies: Dependencies = Dependencies(complete=False)


class StoredSolution(NamedTuple):
    """A solution under one name, with one content."""

    name: str
    definition: str
    digest: str  # empty where a trace gave only the name
    author: str | None


class StoredWorkload(NamedTuple):
    """A workload as it was when a result was taken. A trace gives no digests."""

    definition: str
    definition_digest: str
    uuid: str
    digest: str
    body: str  # its official JSON


class StoredResult(NamedTuple):
    id: int  # grows with time
    solution: int
    workload: int
    context: int
    verdict: str
    official: str | None
    latency_ms: float | None
    spread_ms: float | None
    floor_ms: float | None
    reference_latency_ms: float | None
    timestamp: str
    edge_case: str | None


@dataclass(frozen=True)
class Snapshot:
    """The store at one moment, without logs, findings or sources."""

    solutions: dict[int, StoredSolution]
    workloads: dict[int, StoredWorkload]
    contexts: dict[int, Context]
    measurements: list[StoredResult]
