"""A selection of a dataset, with no solution: pulled, listed or checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.dataset.load import Dataset, Pairs
from harness.evaluation.engine import Engine
from harness.evaluation.flags import Check, Selection, checked
from harness.formats.definition import Definition
from harness.formats.errors import InputError
from harness.model.problem import Problem

if TYPE_CHECKING:
    from harness.dataset.check import Checked


def pull(engine: Engine, given: Mapping[str, Any]) -> tuple[Dataset, Pairs, set[Path], list[Problem]]:
    """Also gives the tensor files that are now here, and what could not be read."""
    flags = checked(Selection, given)
    dataset = engine.dataset(flags)
    pairs = dataset.select(flags["definitions"], flags["workloads"])
    dataset.fetch(workload for _, workload in pairs)
    if not (flags["definitions"] or flags["workloads"]):
        dataset.traces()
    files, problems = set(), list(dataset.problems)
    for definition, workload in pairs:
        found = dataset.fit(definition, workload)
        files |= {tensor.file for tensor in found.tensors.values()}
        problems += [problem for problem in found.problems if problem.code == "blob"]
    return dataset, pairs, files, problems


def listing(engine: Engine, given: Mapping[str, Any]) -> tuple[Dataset, list[Definition], Pairs | None]:
    """Workloads are listed only where some were asked for."""
    flags = checked(Selection, given)
    dataset, definitions, pairs = selection(engine, flags)
    return dataset, definitions, pairs if flags["definitions"] or flags["workloads"] else None


def check(engine: Engine, given: Mapping[str, Any]) -> tuple[Dataset, "Checked"]:
    from harness.dataset.check import check as find_faults  # listing does without NumPy and the store
    from harness.evaluation import loop
    from harness.evaluation.plan import plan

    flags = checked(Check, given)
    dataset, definitions, pairs = selection(engine, flags)
    found = find_faults(dataset, definitions, pairs)
    if flags.get("run"):
        found.references_run = 0
        for job, outcome in loop.run(engine, plan(dataset, found.runnable(pairs), flags=flags), dataset):
            found.add_reference(dataset, job.definition, job.workload, outcome.reference)
    return dataset, found


def selection(engine: Engine, flags: Mapping[str, Any]) -> tuple[Dataset, list[Definition], Pairs]:
    dataset = engine.dataset(flags)
    if not dataset.definitions and not dataset.problems:
        raise InputError("the dataset is empty", path=dataset.label, remedy="Add a file under definitions/.")
    pairs = dataset.select(flags["definitions"], prefixes := flags.get("workloads", ()))
    names = {d.name for d, _ in pairs} if prefixes else set(flags["definitions"] or dataset.definitions)
    return dataset, [definition for name, definition in dataset.definitions.items() if name in names], pairs
