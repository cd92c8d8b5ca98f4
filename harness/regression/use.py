"""Running the workloads of a revision: to lock it, or to see what an update broke."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from harness.dataset.load import Dataset, matching
from harness.evaluation import flags as f
from harness.evaluation import loop
from harness.evaluation.engine import Engine
from harness.evaluation.evaluate import warn_about
from harness.evaluation.plan import plan
from harness.evaluation.survey import selection
from harness.formats.errors import InputError, suggest
from harness.formats.files import AnyPath
from harness.formats.writing import replacing
from harness.model.source import Named
from harness.regression.diff import Diff, diff
from harness.regression.events import TOLERANCE, Regression, compare
from harness.regression.lock import lock_text, open_revisions, require_lock_target, whole_snapshot
from harness.regression.matching import Match
from harness.regression.observation import DIGEST_LENGTH, observe_reference, observe_solution
from harness.regression.snapshot import DatasetSnapshot, WorkloadEntry
from harness.solutions.entry import Entry
from harness.solutions.resolve import resolve_entries


def compare_revisions(old: AnyPath, new: AnyPath, given: Mapping[str, Any]) -> Diff:
    before, after, _ = open_revisions(str(old), str(new), f.checked(f.Diff, given)["definitions"])
    return diff(before, after)


def regress(
    engine: Engine, old: AnyPath, new: AnyPath, arguments: Sequence[Named], given: Mapping[str, Any]
) -> Regression:
    flags = f.checked(f.Regress, given)
    before, after, locked_seed = open_revisions(str(old), str(new), flags["definitions"])
    if arguments and after.dataset is None:
        raise InputError(
            "a solution cannot be run on a lock file", path=new, remedy="Give the lock file as OLD."
        )
    named = [name for name in flags["definitions"] if name in after.definitions]
    entrants = _entrants(arguments, after.dataset, named) if after.dataset else []
    if entrants and not any(entrant.solution.definition in after.definitions for entrant in entrants):
        cause = f"no solution given is for a definition that is compared: {', '.join(after.definitions)}"
        raise InputError(cause, remedy="Lock the dataset again, with these solutions.")
    found = diff(before, after)
    matches = _to_run(found, entrants, flags["workloads"])
    observer = _Observer(engine, {"seed": locked_seed or 0} | flags)
    # A removed workload is run only to say how its definition fared before.
    living = {match.entry.definition for match in matches if match.new}
    news = [match.new for match in matches if match.new]
    observer.references(before, [m.old for m in matches if m.old and m.old.definition in living])
    observer.references(after, news)
    observer.solutions(before, [match.old for match in matches if match.old and match.new], entrants)
    observer.solutions(after, news, entrants)
    return compare(found, matches, flags.get("tolerance", TOLERANCE))


def lock(
    engine: Engine, arguments: Sequence[Named], given: Mapping[str, Any]
) -> tuple[DatasetSnapshot, Path]:
    flags = f.checked(f.Lock, given, seed=0, out="dataset.lock")
    if flags.get("no_run") and arguments:
        raise InputError("a SOLUTION cannot be recorded with --no-run", remedy="Leave one of them out.")
    require_lock_target(flags["out"])
    dataset, definitions, _ = selection(engine, flags)
    entrants = _entrants(arguments, dataset, flags["definitions"])
    snapshot = whole_snapshot(dataset, [definition.name for definition in definitions])
    with replacing(flags["out"]) as file:
        if not flags.get("no_run"):
            observer = _Observer(engine, flags)
            observer.references(snapshot, snapshot.entries)
            observer.solutions(snapshot, snapshot.entries, entrants)
        file.write(lock_text(snapshot, flags["definitions"], flags["seed"]))
    return snapshot, flags["out"]


@dataclass(frozen=True)
class _Observer:
    engine: Engine
    flags: Mapping[str, Any]

    def references(self, snapshot: DatasetSnapshot, entries: list[WorkloadEntry]) -> None:
        """Sets each entry's `observed`. A lock file's entries keep what it recorded."""
        by_key = {(entry.definition, entry.uuid): entry for entry in entries}
        for job, outcome in self._run(snapshot, entries, [], task="describe"):
            entry = by_key[job.definition.name, job.workload.uuid]
            is_drawn = any(entry.kind(name) in ("random", "custom") for name in job.definition.inputs)
            entry.observed = observe_reference(outcome.reference, self._generator() if is_drawn else None)

    def solutions(
        self, snapshot: DatasetSnapshot, entries: list[WorkloadEntry], entrants: list[Entry]
    ) -> None:
        """After the references, and only where they are valid."""
        valid = [
            entry for entry in entries if entrants and entry.observed and entry.observed.verdict == "pass"
        ]
        observations = {(entry.definition, entry.uuid): entry.observed for entry in valid if entry.observed}
        for job, outcome in self._run(snapshot, valid, entrants):
            pairs = zip_longest(outcome.results, outcome.dependencies)
            runs = {result.solution: observe_solution(result, dependencies) for result, dependencies in pairs}
            observations[job.definition.name, job.workload.uuid].solutions |= runs

    def _run(
        self, snapshot: DatasetSnapshot, entries: list[WorkloadEntry], entrants: list[Entry], **task: Any
    ) -> list[loop.Finished]:
        if snapshot.dataset is None:
            return []
        pairs, solutions = [snapshot.pair(entry) for entry in entries], [e.solution for e in entrants]
        jobs = plan(snapshot.dataset, pairs, solutions, flags=self.flags, **task)
        return loop.run(self.engine, jobs, snapshot.dataset, entrants)

    def _generator(self) -> str:
        """A seed gives other values on another kind of device, and may in another release of torch."""
        hardware = self.engine.backend.hardware or "a Ray cluster"
        release = ".".join(importlib.metadata.version("torch").split(".")[:2])
        device = "cpu" if hardware.startswith("CPU:") else hardware
        return f"seed {self.flags['seed']}, torch {release}, {device}"


def _entrants(arguments: Sequence[Named], dataset: Dataset, definitions: Sequence[str]) -> list[Entry]:
    """Unlike `evaluate`, no argument means no solution."""
    entrants = resolve_entries(arguments, dataset, definitions) if arguments else []
    warn_about(entrants)
    keys = [(entrant.solution.definition, entrant.solution.name) for entrant in entrants]
    if twice := next((key[1] for key in keys if keys.count(key) > 1), None):
        remedy = "Results are matched by name, so rename one of them."
        raise InputError(f'two different solutions are named "{twice}"', remedy=remedy)
    return entrants


def _has_other_solution(match: Match, entrants: Sequence[Entry]) -> bool:
    """Whether a lock file lacks a verdict on this workload for some solution as it is now."""
    if not (match.old and match.new):
        return False
    locked, later = (side.observed.solutions if side.observed else {} for side in (match.old, match.new))
    digests = {name: run.digest for name, run in later.items()}  # if NEW is a lock file too
    for solution in (entrant.solution for entrant in entrants):
        if solution.definition == match.new.definition:
            digests[solution.name] = solution.digest[:DIGEST_LENGTH]
    return not all(name in locked and locked[name].stands_for(digest) for name, digest in digests.items())


def _to_run(found: Diff, entrants: Sequence[Entry], prefixes: Sequence[str]) -> list[Match]:
    uuids = [entry.uuid for entry in (*found.new.entries, *found.old.entries)]
    chosen: set[str] = set()
    for prefix in prefixes:
        chosen.update(matches := matching(uuids, prefix))
        if not matches:
            starts = {uuid[: len(prefix)] for uuid in uuids}
            remedy = suggest(prefix, starts, "`harness dataset diff -v` lists them.")
            raise InputError(f'no workload\'s uuid starts with "{prefix}"', remedy=remedy)
    affected = {id(match) for part in found.definitions for match in part.affected}
    return [
        match
        for part in found.definitions
        for match in part.matches
        if id(match) in affected or (found.old.dataset is None and _has_other_solution(match, entrants))
        if not prefixes or any(entry.uuid in chosen for entry in (match.old, match.new) if entry)
    ]
