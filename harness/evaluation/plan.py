"""From a selection of workloads and solutions to jobs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from harness.dataset.constraints import broken_constraints
from harness.dataset.load import Dataset
from harness.dataset.resize import Resized
from harness.dataset.sizes import Pair, tensor_bytes
from harness.dataset.threads import in_threads
from harness.families import edge_workloads, settings_for
from harness.formats.definition import Definition
from harness.formats.errors import InputError
from harness.formats.solution import Solution
from harness.formats.text import encodable
from harness.formats.workload import Workload
from harness.model.job import MOST_ENTRANTS, Job
from harness.model.settings import Settings
from harness.store.caches import cap_bytes


def plan(
    dataset: Dataset,
    pairs: Sequence[Pair],
    solutions: Sequence[Solution] = (),
    baselines: Sequence[Solution] = (),
    flags: Mapping[str, Any] | None = None,
    **fields: Any,
) -> list[Job]:
    """A job per workload that some solution is for; with no solutions, per workload, for the reference alone.

    Pairs come from `Dataset.select` or `edge_pairs`. A workload whose tensors cannot be read still gets a
    job, which reports it as invalid. Of `flags`, those count that are settings or fields of a job;
    `fields` are more of the latter.
    """
    flags = flags or {}
    settings = {name: flags.get(name) for name in Settings.model_fields} | {"timeout_s": flags.get("timeout")}
    fields |= {name: flags[name] for name in ("fresh_process", "time_reference", "per_head") if name in flags}
    cap_bytes()  # a bad setting is reported here, not from inside a worker
    pairs = [pair for pair in pairs if not solutions or any(s.definition == pair[0].name for s in solutions)]
    dataset.fetch(workload for _, workload in pairs)
    # Hashing tensors releases the GIL.
    bare = in_threads(lambda pair: _job(dataset, pair[0], pair[1], settings, fields), pairs)
    for path in [dataset.spec, *(file for job in bare for file in job.blobs.values())]:
        if path != encodable(path):  # jobs and results travel as JSON
            raise InputError("its name is not UTF-8", path=path, remedy="Rename it, or the folder above it.")
    jobs = []
    for name in dict.fromkeys(definition.name for definition, _ in pairs):
        baseline = next((s for s in baselines if s.definition == name), None)
        entered = [solution for solution in solutions if solution.definition == name]
        for start in range(0, max(len(entered), 1), MOST_ENTRANTS - 1):
            batch = entered[start : start + MOST_ENTRANTS - 1]
            jobs += [_entered(job, batch, baseline) for job in bare if job.definition.name == name]
    return jobs


def edge_pairs(definitions: Iterable[Definition], dataset: Dataset | None = None) -> list[Pair]:
    """An operator of no known family has them only if `dataset` gives a workload to vary."""
    return [(definition, w) for definition in definitions for w in _edges(definition, dataset).values()]


def _edges(definition: Definition, dataset: Dataset | None) -> dict[str, Workload]:
    workloads = dataset.workloads.get(definition.name, []) if dataset else []
    # Small, but not the smallest, whose single row or token would show little.
    ordered = sorted(workloads, key=lambda workload: tensor_bytes(definition, workload))
    sample = ordered[(len(ordered) + 2) // 4] if ordered else None
    return {
        name: workload
        for name, workload in edge_workloads(definition, sample).items()
        if (sample and workload.axes == sample.axes) or not broken_constraints(definition, workload.axes)
    }


def _job(
    dataset: Dataset,
    definition: Definition,
    workload: Workload,
    flags: dict[str, Any],
    fields: dict[str, Any],
) -> Job:
    job = Job(
        definition=definition,
        workload=workload,
        settings=settings_for(definition, workload, **flags),
        **fields,
    )
    job.resized = isinstance(workload, Resized)
    if workload.uuid.startswith("edge-"):
        job.edge_case = next((name for name, w in _edges(definition, dataset).items() if w == workload), None)
    try:
        job.blobs = dataset.blobs(definition, workload)
        job.workload_digest = job.edge_case or dataset.workload_digest(definition, workload)
    except InputError as error:
        job.fault = str(error)
    return job


def _entered(job: Job, solutions: list[Solution], baseline: Solution | None) -> Job:
    """Edge cases are not scored, so they need no baseline. It is copied, since a job knows it by identity."""
    rival = baseline.model_copy() if baseline and not job.edge_case else None
    return job.model_copy(update={"solutions": solutions, "baseline": rival})
