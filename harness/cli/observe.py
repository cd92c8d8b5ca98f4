"""Running workloads for `dataset check --run`, `dataset lock` and `regress`."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass

from harness.cli.output import warn
from harness.cli.sweep import Finished, sweep
from harness.dataset.load import Dataset, Pairs
from harness.evaluation.plan import Options, plan
from harness.formats.errors import InputError
from harness.gpu.devices import hardware_name
from harness.regression.matching import Match
from harness.regression.observation import observe_reference, observe_solution
from harness.regression.snapshot import Entry, Snapshot
from harness.solutions.entry import Entry as Entrant
from harness.solutions.resolve import resolve_entries


def resolve_entrants(arguments: Sequence[str], dataset: Dataset) -> list[Entrant]:
    """Unlike `evaluate`, no argument means no solution."""
    entrants = resolve_entries(arguments, dataset) if arguments else []
    seen = set()
    for entrant in entrants:
        warn(*entrant.warnings)
        if (key := (entrant.solution.definition, entrant.solution.name)) in seen:
            remedy = "Results are matched by name, so rename one of them."
            raise InputError(f'two different solutions are named "{key[1]}"', remedy=remedy)
        seen.add(key)
    return entrants


@dataclass(frozen=True)
class Observer:
    devices: Sequence[str]
    seed: int
    timeout_s: float | None

    def judge_references(self, dataset: Dataset, pairs: Pairs) -> list[Finished]:
        return self._run(dataset, pairs, [], self._options())

    def observe_references(self, snapshot: Snapshot, entries: list[Entry]) -> None:
        """Sets each entry's `observed`. A lock file's entries keep what it recorded."""
        if snapshot.dataset is None:
            return
        pairs = [snapshot.pair(entry) for entry in entries]
        by_key = {(entry.definition, entry.uuid): entry for entry in entries}
        for job, outcome in self._run(snapshot.dataset, pairs, [], self._options(statistics=True)):
            entry = by_key[job.definition.name, job.workload.uuid]
            is_drawn = any(entry.kind(name) == "random" for name in job.definition.inputs)
            entry.observed = observe_reference(outcome.reference, self._generator() if is_drawn else None)

    def observe_solutions(self, snapshot: Snapshot, entries: list[Entry], entrants: list[Entrant]) -> None:
        """After the references, and only where they are valid."""
        if snapshot.dataset is None or not entrants:
            return
        valid = [entry for entry in entries if entry.observed and entry.observed.verdict == "pass"]
        observations = {(entry.definition, entry.uuid): entry.observed for entry in valid if entry.observed}
        pairs = [snapshot.pair(entry) for entry in valid]
        for job, outcome in self._run(snapshot.dataset, pairs, entrants, self._options()):
            runs = {result.solution: observe_solution(result) for result in outcome.results}
            observations[job.definition.name, job.workload.uuid].solutions |= runs

    def observe_update(
        self, old: Snapshot, new: Snapshot, matches: list[Match], entrants: list[Entrant]
    ) -> None:
        # A removed workload is run only to say how its definition fared before.
        living = {match.entry.definition for match in matches if match.new}
        news = [match.new for match in matches if match.new]
        self.observe_references(old, [m.old for m in matches if m.old and m.old.definition in living])
        self.observe_references(new, news)
        self.observe_solutions(old, [match.old for match in matches if match.old and match.new], entrants)
        self.observe_solutions(new, news, entrants)

    def _options(self, statistics: bool = False) -> Options:
        settings = {"seed": self.seed, "timeout_s": self.timeout_s}
        return Options(settings=settings, statistics="tokens" if statistics else None)

    def _run(
        self, dataset: Dataset, pairs: Pairs, entrants: list[Entrant], options: Options
    ) -> list[Finished]:
        jobs = plan(dataset, pairs, [entrant.solution for entrant in entrants], options)
        return sweep(jobs, self.devices, dataset, entries=entrants) if jobs else []

    def _generator(self) -> str:
        """A seed gives other values on another kind of device, and may in another release of torch."""
        device = "cpu" if self.devices[0] == "cpu" else hardware_name(self.devices[0])
        release = ".".join(importlib.metadata.version("torch").split(".")[:2])
        return f"seed {self.seed}, torch {release}, {device}"
