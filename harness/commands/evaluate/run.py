"""Solutions on a selection of workloads."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple

from harness.commands.evaluate import Evaluate
from harness.commands.evaluate.evaluation import Evaluation
from harness.commands.evaluate.gate import SpeedCheck, is_narrowly_slower, limit_of, speed_check
from harness.dataset.load import Dataset
from harness.dataset.sizes import Pair
from harness.engine import loop
from harness.engine.any_operator import dataset_of
from harness.engine.engine import Engine
from harness.engine.loop import FinishedJob
from harness.engine.options import words_in
from harness.engine.plan import plan
from harness.engine.selection import edge_pairs, select
from harness.results.summary import attach_baseline
from harness.schema.errors import InputError
from harness.schema.job import MOST_ENTRANTS, Job
from harness.schema.targets import TARGETS
from harness.solutions.at_commit import Commit, ref_in
from harness.solutions.entry import Entry, warn_about
from harness.solutions.resolve import resolve_baselines, resolve_entries

_BUDGET_S, _GATE_BUDGET_S = 0.25, 10.0

log = logging.getLogger("harness")


class _Match(NamedTuple):
    """Candidates, with at most one baseline for each of their definitions."""

    candidates: Sequence[Entry]
    baselines: Sequence[Entry]
    commit: Commit | None = None  # under git:REF


def evaluate(engine: Engine, options: Evaluate) -> Evaluation:
    _targets(options.compile_for)  # before a reference is probed, which may take long
    if limit_of(options.max_slowdown) is not None and not options.baselines:
        raise InputError("--max-slowdown needs a baseline", remedy="Add one, such as --baseline git:main.")
    if options.resume and engine.ray:
        raise InputError("--resume matches results by this machine's GPU", remedy="Leave it out with --ray.")
    dataset, options = dataset_of(engine, options, forward_too=True)
    candidates = resolve_entries(options.solutions, dataset, options.definitions)
    return evaluate_entries(engine, options, dataset, candidates)


def evaluate_entries(
    engine: Engine,
    options: Evaluate,
    dataset: Dataset,
    candidates: Sequence[Entry],
    *,
    baseline_once: bool = False,
) -> Evaluation:
    """With `baseline_once`, all of a batch's speedups on a workload are over the same time."""
    names = list(dict.fromkeys(entry.solution.definition for entry in candidates))
    if (ref := ref_in(options.baselines)) is not None:
        matches = _against_commit(ref, candidates, dataset)
    else:
        matches = [_Match(candidates, resolve_baselines(options.baselines, dataset, names))]
    baselines = [entry for match in matches for entry in match.baselines]
    entries = [*baselines, *candidates]
    warn_about([*candidates, *baselines])
    in_lanes = len(candidates) >= MOST_ENTRANTS * len(names)  # which start their own processes
    engine.start(1 if in_lanes else len(entries))
    start, limit = monotonic(), limit_of(options.max_slowdown)
    pairs = select(
        dataset,
        names,
        options.workloads,
        options.axes,
        quick=options.quick,
        edge_cases=options.edge_cases,
        layouts=words_in(options.layouts),
    )
    jobs = [job for match in matches for job in _jobs(dataset, pairs, match, options, baseline_once)]
    finished = loop.run(
        engine,
        jobs,
        dataset,
        entries,
        stop_at="failure" if options.fail_fast else "never" if options.fresh_process else "hang",
        resume=options.resume and options.audit_seed is None,
        on_result=options.on_result,
    )
    _share_baselines(finished)
    _confirm(finished, lambda again: loop.run(engine, again, dataset, entries, on_result=options.on_result))
    checks = list(_speed_checks(finished, matches)) if baselines else []
    named = "contest" in options.baselines or any(entry.argument.startswith("name:") for entry in entries)
    return Evaluation(
        dataset,
        loop.results_of(finished),
        candidates,
        not_run=sum(len(job.solutions) for job in jobs) - sum(len(job.solutions) for job, _ in finished),
        elapsed_s=monotonic() - start,
        skipped=dataset.skipped(names, options.workloads, solutions=named),
        jobs={id(result): job for job, outcome in finished for result in outcome.results},
        edge_cases={} if options.edge_cases else _edge_cases_left(dataset, names, jobs),
        max_slowdown=limit,
        speed_checks=checks if limit is not None else [],
    )


def _against_commit(ref: str, candidates: Sequence[Entry], dataset: Dataset) -> list[_Match]:
    matches = []
    for entry in candidates:
        commit = Commit.named(ref, entry)
        then = commit.entry(entry, dataset.definition(entry.solution.definition))
        matches.append(_Match([entry], [then] if then else [], commit))
    if not any(match.baselines for match in matches):
        remedy = "Evaluate a new entry without --baseline."
        raise InputError(f"it is not in {ref}", path=candidates[0].files[0], remedy=remedy)
    return matches


def _jobs(
    dataset: Dataset, pairs: Sequence[Pair], match: _Match, options: Evaluate, baseline_once: bool
) -> list[Job]:
    entries = [*match.baselines, *match.candidates]
    jobs = plan(
        dataset,
        pairs,
        [entry.solution for entry in match.candidates],
        [entry.solution for entry in match.baselines],
        options.settings,
        baseline_once=baseline_once,
        fresh_process=options.fresh_process,
        time_reference=options.time_reference,
        use_cache=not options.no_cache,
        compile_for=_targets(options.compile_for),
        audit_seed=options.audit_seed,
        origins={
            e.solution.digest: os.path.realpath(e.argument) for e in entries if os.path.exists(e.argument)
        },
    )
    limit = limit_of(options.max_slowdown)
    usual_s = _BUDGET_S if limit is None else _GATE_BUDGET_S
    for job in jobs:
        job.max_slowdown, job.budget_s = limit, usual_s if options.budget is None else options.budget
    return jobs


def _share_baselines(finished: Sequence[FinishedJob]) -> None:
    """Those that had a job to themselves."""
    apart = {
        (j.definition.name, j.workload.uuid): outcome.results for j, outcome in finished if not j.solutions
    }
    for job, outcome in finished:
        if job.solutions and (baseline := apart.get((job.definition.name, job.workload.uuid))):
            attach_baseline([*outcome.results, *baseline])


def _confirm(finished: Sequence[FinishedJob], run: Callable[[list[Job]], list[FinishedJob]]) -> None:
    """A narrow slowdown must show again in new processes. Their result takes the place of the first."""
    again, places = [], []
    for job, outcome in finished:
        for place, result in enumerate(outcome.results):
            if is_narrowly_slower(result):
                again.append(
                    job.model_copy(update={"solutions": [job.solutions[place]], "fresh_process": True})
                )
                places.append((outcome.results, place))
    for (results, place), (_, outcome) in zip(places, run(again) if again else (), strict=True):
        results[place] = outcome.results[0]


def _speed_checks(finished: Sequence[FinishedJob], matches: Sequence[_Match]) -> Iterator[SpeedCheck]:
    commits = {m.candidates[0].solution.digest: m.commit for m in matches if m.commit}

    @functools.cache
    def shared(commit: Commit, files: frozenset[str]) -> str | None:
        if changed := commit.changed_since(files):
            log.warning(
                f"{changed[0]} has changed since {commit.ref}, but the baseline reads it as it is now"
            )
        return next(iter(changed), None)

    for job, outcome in finished:
        if not (job.timed and job.solutions):
            continue
        commit, baseline = commits.get(job.solutions[0].digest), outcome.results[-1] if job.baseline else None
        read = frozenset(outcome.dependencies[-1].files if baseline and outcome.dependencies else ())
        for result in (r for r in outcome.results if r.role == "candidate" and r.verdict == "pass"):
            if commit and not baseline:
                yield SpeedCheck(result, "new", f"it is new since {commit.ref}")
            else:
                yield speed_check(result, baseline, shared(commit, read) if commit else None)


def _edge_cases_left(dataset: Dataset, names: Sequence[str], jobs: Sequence[Job]) -> Counter[str]:
    run = {(job.definition.name, job.workload.uuid) for job in jobs}
    pairs = edge_pairs(map(dataset.definition, names), dataset)
    return Counter(definition.name for definition, edge in pairs if (definition.name, edge.uuid) not in run)


def _targets(given: str | Sequence[str]) -> list[str]:
    targets = [target.strip() for target in (given.split(",") if isinstance(given, str) else given)]
    if wrong := [target for target in targets if target not in TARGETS]:
        raise InputError(f'cannot compile for "{wrong[0]}"', remedy=f"Choose among {','.join(TARGETS)}.")
    return targets
