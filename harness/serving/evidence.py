"""Which stored solutions may answer a call: those whose current code passed on this hardware at its sizes."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from harness.contest.scoring import standing
from harness.dataset.load import Dataset
from harness.formats.definition import Definition
from harness.formats.errors import InputError, as_input_errors
from harness.formats.solution import Solution
from harness.formats.workload import ScalarInput, Workload
from harness.model.result import Result
from harness.solutions import of_reference
from harness.solutions.resolve import resolve_entries
from harness.store import Store
from harness.store.records import Measurement, Snapshot


@dataclass(frozen=True)
class Trial:
    """What counts for one solution on one workload."""

    solution: Solution
    workload: Workload
    hardware: str
    passed: Result | None  # None if it failed


def read_trials(dataset: Dataset) -> dict[str, list[Trial]]:
    """By definition. The sources are the store's: those that were judged."""
    with Store.open(create=False) as store:
        snapshot = store.snapshot()
        digests = {name: definition.digest for name, definition in dataset.definitions.items()}
        groups: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        for m in snapshot.measurements:
            subject = snapshot.workloads[m.workload]
            if subject.definition_digest == digests.get(subject.definition):
                groups[subject.definition, snapshot.solutions[m.solution].name].append(m)
        trials: dict[str, list[Trial]] = defaultdict(list)
        for (name, _), group in groups.items():
            solution = store.solution(group[-1].solution)
            if solution and _is_current(solution, snapshot.contexts[group[-1].context].source, dataset):
                for m in _decisive(group, solution.digest, snapshot):
                    subject = snapshot.workloads[m.workload]
                    workload = Workload.model_validate_json(subject.body)
                    if m.edge_case or _is_unchanged(dataset, name, workload, subject.digest):
                        result = store.details(m.id) if standing(m) == "passed" else None
                        hardware = snapshot.contexts[m.context].hardware
                        passed = result if isinstance(result, Result) and _is_pure(result) else None
                        trials[name].append(Trial(solution, workload, hardware, passed))
    for problem in store.problems:
        logging.getLogger("harness").warning(problem)
    return trials


def ranked(
    trials: list[Trial], hardware: str, axes: Mapping[str, int], numbers: Mapping[str, float]
) -> list[tuple[Solution, Result]]:
    """The fastest first. Each passed with these axes and numbers, and failed nowhere with these axes."""
    here = [t for t in trials if t.hardware == hardware and t.workload.axes.items() >= axes.items()]
    failed = {trial.solution.name for trial in here if not trial.passed}
    passes: dict[str, list[Result]] = defaultdict(list)
    for trial in here:
        given = ((trial.workload.input(name), number) for name, number in numbers.items())
        alike = all(source.value == number for source, number in given if isinstance(source, ScalarInput))
        if alike and trial.passed and trial.passed.latency_ms and trial.solution.name not in failed:
            passes[trial.solution.name].append(trial.passed)
    solutions = {trial.solution.name: trial.solution for trial in here}

    def speed(name: str) -> tuple[bool, float]:
        results = passes[name]  # times by CUDA events hold launch overhead, so they come after CUPTI's
        return any(r.timer == "cuda-events" for r in results), fmean(r.latency_ms or 0 for r in results)

    return [(solutions[name], passes[name][-1]) for name in sorted(passes, key=speed)]


def _decisive(group: list[Measurement], digest: str, snapshot: Snapshot) -> list[Measurement]:
    """The latest verdict on each workload and hardware. A lenient one does not undo a strict one."""
    latest: dict[tuple[str, str, str], tuple[bool, Measurement]] = {}
    for m in group:
        context, subject = snapshot.contexts[m.context], snapshot.workloads[m.workload]
        if snapshot.solutions[m.solution].digest == digest and standing(m) != "unjudged":
            strict = bool(context.settings and context.settings.judge == "strict")
            key = context.hardware, subject.uuid, subject.digest
            if key not in latest or strict >= latest[key][0]:
                latest[key] = strict, m
    return [m for _, m in latest.values()]


def _is_current(solution: Solution, source: str | None, dataset: Dataset) -> bool:
    """Whether it is still what its files say, where they are at hand. The reference is no solution here."""
    if solution.author == of_reference.AUTHOR and solution.name in of_reference.WRAPPERS:
        return False
    if source is None or not os.path.exists(source):
        return dataset.solutions.get(solution.name, solution).digest == solution.digest
    with suppress(InputError), as_input_errors():
        entries = resolve_entries([source], dataset, [solution.definition])
        return any(entry.solution.digest == solution.digest for entry in entries)
    return False


def _is_unchanged(dataset: Dataset, name: str, workload: Workload, digest: str) -> bool:
    """A server need not hold the tensor files: where they cannot be read, the workload's record decides."""
    definition: Definition = dataset.definitions[name]
    for current in dataset.workloads[name]:
        if current.uuid == workload.uuid:
            with suppress(InputError):
                return dataset.workload_digest(definition, current) == digest
            return current == workload
    return False


def _is_pure(result: Result) -> bool:
    """The judge only warns of an input that is overwritten with an output. A model may still need it."""
    return all(finding.code != "in-place-output" for finding in result.findings)
