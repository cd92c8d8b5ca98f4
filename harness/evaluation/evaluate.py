"""Solutions on a selection of workloads."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from harness.contest.summary import Score, by_solution, exit_status, score_of
from harness.dataset.load import Dataset, Pairs, has_prefix, matching
from harness.dataset.resize import resized_pairs
from harness.dataset.sizes import span_sizes
from harness.evaluation import loop
from harness.evaluation.any_operator import dataset_of
from harness.evaluation.engine import Engine
from harness.evaluation.flags import Evaluate, checked
from harness.evaluation.plan import edge_pairs, plan
from harness.formats.errors import InputError
from harness.gpu.targets import TARGETS
from harness.model.problem import Problem
from harness.model.result import Result
from harness.model.source import Named
from harness.solutions.entry import Entry
from harness.solutions.resolve import resolve_baselines, resolve_entries

log = logging.getLogger("harness")


@dataclass(frozen=True)
class Evaluation:
    dataset: Dataset
    results: list[Result]  # of candidates and baselines
    entries: Sequence[Entry] = ()
    not_run: int = 0
    elapsed_s: float = 0.0
    skipped: Sequence[Problem] = ()  # unreadable records that the selection may have needed

    @property
    def exit_status(self) -> int:
        return exit_status(self.results, skipped=bool(self.skipped))

    def in_role(self, role: str) -> list[Result]:
        return [result for result in self.results if result.role == role]

    def scores(self) -> list[tuple[list[Result], Score]]:
        """Each candidate's results, with what they add up to."""
        paths = {(entry.solution.name, entry.solution.digest): entry.argument for entry in self.entries}
        scored = []
        for group in by_solution(self.in_role("candidate")):
            first = group[0]
            path = paths.get((first.solution, first.digests.solution))
            scored.append((group, score_of(group, len(self.dataset.workloads[first.definition]), path)))
        return scored


def evaluate(
    engine: Engine,
    arguments: Sequence[Named],
    given: Mapping[str, Any],
    on_result: Callable[[Result], object] | None = None,
) -> Evaluation:
    flags = checked(Evaluate, given)
    resume, targets = flags.get("resume", False), _targets(flags.get("compile_for", ()))
    if resume and engine.ray:
        raise InputError("--resume matches results by this machine's GPU", remedy="Leave it out with --ray.")
    dataset = dataset_of(engine, flags)
    candidates = resolve_entries(arguments, dataset, flags["definitions"])
    names = list(dict.fromkeys(entry.solution.definition for entry in candidates))
    baselines = resolve_baselines(flags["baselines"], dataset, names)
    warn_about([*candidates, *baselines])
    engine.start(len(candidates) + len(baselines))
    start = monotonic()
    jobs = plan(
        dataset,
        select(dataset, names, flags),
        [entry.solution for entry in candidates],
        [entry.solution for entry in baselines],
        flags,
        use_cache=not flags.get("no_cache"),
        compile_for=targets,
    )
    entries, fail_fast = [*baselines, *candidates], flags.get("fail_fast", False)
    finished = loop.run(
        engine, jobs, dataset, entries, fail_fast=fail_fast, resume=resume, on_result=on_result
    )
    results = loop.results_of(finished)
    named = "contest" in flags["baselines"] or any(entry.argument.startswith("name:") for entry in entries)
    skipped = dataset.skipped(names, flags["workloads"], solutions=named)
    return Evaluation(dataset, results, candidates, len(jobs) - len(finished), monotonic() - start, skipped)


def warn_about(entries: Sequence[Entry]) -> None:
    for warning in (warning for entry in entries for warning in entry.warnings):
        log.warning(warning)


def _targets(given: str | Sequence[str]) -> list[str]:
    targets = [target.strip() for target in (given.split(",") if isinstance(given, str) else given)]
    if wrong := [target for target in targets if target not in TARGETS]:
        raise InputError(f'cannot compile for "{wrong[0]}"', remedy=f"Choose among {','.join(TARGETS)}.")
    return targets


def select(dataset: Dataset, names: list[str], flags: Mapping[str, Any]) -> Pairs:
    edges = edge_pairs(map(dataset.definition, names), dataset) if flags.get("edge_cases") else []
    if flags.get("edge_cases") and not edges:
        log.warning("there are no edge cases for these definitions")
    prefixes = flags["workloads"]
    special = [p for p in prefixes if p.startswith("edge") and any(has_prefix(w.uuid, p) for _, w in edges)]
    ordinary = [prefix for prefix in prefixes if prefix not in special]
    resized = resized_pairs(dataset, names, flags["axes"])
    whole = not prefixes and (not resized or flags.get("quick"))
    pairs = dataset.select(names, ordinary) if ordinary or whole else []
    pairs = span_sizes(pairs) if flags.get("quick") else pairs
    pairs += resized
    chosen = {uuid for prefix in special for uuid in matching([w.uuid for _, w in edges], prefix)}
    pairs += [pair for pair in edges if not prefixes or pair[1].uuid in chosen]
    if not pairs:
        raise dataset.without_workloads(names, f"no workloads for {', '.join(names)}")
    for name in names:
        if not dataset.workloads[name] and not resized:
            log.warning(f"{dataset.label} has no workloads for {name}")
    return pairs
