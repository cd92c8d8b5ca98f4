"""From a selection of workloads and solutions to jobs."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from harness.dataset.load import Dataset
from harness.dataset.resize import Resized
from harness.dataset.sizes import Pair
from harness.dataset.threads import in_threads
from harness.engine.options import Overrides
from harness.families import settings_for
from harness.files.caches import cap_bytes
from harness.files.text import encodable
from harness.schema.definition import Definition
from harness.schema.errors import InputError
from harness.schema.job import MOST_ENTRANTS, Job
from harness.schema.permissions import Permissions
from harness.schema.solution import Solution
from harness.schema.workload import EdgeCase, Workload


class JobFields(TypedDict, total=False):
    task: str
    per_head: bool
    fresh_process: bool
    time_reference: bool
    use_cache: bool
    compile_for: list[str]
    audit_seed: int | None
    origins: dict[str, str]


def plan(
    dataset: Dataset,
    pairs: Sequence[Pair],
    solutions: Sequence[Solution] = (),
    baselines: Sequence[Solution] = (),
    settings: Overrides | None = None,
    *,
    baseline_once: bool = False,
    **fields: Unpack[JobFields],
) -> list[Job]:
    """A job per workload that some solution is for; with no solutions, per workload, for the reference alone.

    A workload whose tensors cannot be read still gets a job, which reports it as invalid. With
    `baseline_once`, solutions that need several jobs for a workload share one more, for the baseline alone.
    """
    cap_bytes()  # a bad setting is reported here, not from inside a worker
    pairs = [pair for pair in pairs if not solutions or any(s.definition == pair[0].name for s in solutions)]
    dataset.fetch(workload for _, workload in pairs)
    # Hashing tensors releases the GIL.
    bare = in_threads(lambda pair: _job(dataset, pair[0], pair[1], settings or {}, fields), pairs)
    for path in [dataset.spec, *(file for job in bare for file in job.blobs.values())]:
        if path != encodable(path):  # jobs and results travel as JSON
            raise InputError("its name is not UTF-8", path=path, remedy="Rename it, or the folder above it.")
    jobs = []
    for name in dict.fromkeys(definition.name for definition, _ in pairs):
        baseline = next((s for s in baselines if s.definition == name), None)
        entered = [solution for solution in solutions if solution.definition == name]
        own, room = [job for job in bare if job.definition.name == name], MOST_ENTRANTS - 1
        if baseline_once and baseline and len(entered) > room:
            jobs += [_entered(job, [], baseline) for job in own if job.timed]
            baseline, room = None, MOST_ENTRANTS
        for start in range(0, max(len(entered), 1), room):
            jobs += [_entered(job, entered[start : start + room], baseline) for job in own]
    return jobs


def _job(
    dataset: Dataset, definition: Definition, workload: Workload, settings: Overrides, fields: JobFields
) -> Job:
    own: dict[str, Any] = {name: value for name, value in settings.items() if name != "permissions"}
    job = Job(
        definition=definition,
        workload=workload,
        settings=settings_for(definition, workload, **own),
        permissions=settings.get("permissions", Permissions()),
        **fields,
    )
    job.resized = isinstance(workload, Resized)
    shrunk = definition.is_draft and definition.authored and definition.authored.constants
    job.unscored = bool(shrunk) or not workload.timed
    job.edge_case = workload.name if isinstance(workload, EdgeCase) else None
    try:
        job.blobs = dataset.blobs(definition, workload)
        job.workload_digest = job.edge_case or dataset.workload_digest(definition, workload)
    except InputError as error:
        job.fault = str(error)
    return job


def _entered(job: Job, solutions: list[Solution], baseline: Solution | None) -> Job:
    """Edge cases are not scored, so they need no baseline. It is copied, since a job knows it by identity."""
    rival = baseline.model_copy() if baseline and job.timed else None
    return job.model_copy(update={"solutions": solutions, "baseline": rival})
