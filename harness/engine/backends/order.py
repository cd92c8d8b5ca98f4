"""The order in which several devices take jobs."""

from collections.abc import Sequence

from harness.dataset.sizes import tensor_bytes
from harness.schema.job import Job


def longest_first(jobs: Sequence[Job]) -> list[Job]:
    """So that no device is left with a long job at the end. Jobs for the same solutions stay together."""
    groups: dict[tuple[str, ...], list[Job]] = {}
    for job in jobs:
        groups.setdefault((job.definition.name, *(s.name for s in job.entrants)), []).append(job)
    ordered = [sorted(group, key=_size, reverse=True) for group in groups.values()]
    return [job for group in sorted(ordered, key=lambda group: -_size(group[0])) for job in group]


def _size(job: Job) -> int:
    return tensor_bytes(job.definition, job.workload)
