"""What `harness evaluate` does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import click

from harness.backends.local import Pool
from harness.backends.worker import Worker
from harness.cli.output import warn
from harness.cli.sweep import Runner, sweep, warn_if_shared
from harness.contest.summary import exit_status
from harness.dataset.load import Dataset, has_prefix, open_dataset
from harness.dataset.sizes import Pair, span_sizes
from harness.evaluation.plan import Options, edge_pairs, plan
from harness.formats.errors import InputError
from harness.formats.text import printable
from harness.render.evaluation import render
from harness.render.evaluation_json import to_json
from harness.solutions.entry import Entry
from harness.solutions.resolve import resolve_baselines, resolve_entries


@dataclass(frozen=True)
class Request:
    """The command's arguments, less the judge's settings."""

    solutions: tuple[str, ...]
    dataset: str | None
    definitions: tuple[str, ...]
    workloads: tuple[str, ...]
    devices: list[str]
    baselines: tuple[str, ...]
    edge_cases: bool
    quick: bool
    fail_fast: bool
    resume: bool
    watch: bool
    fresh_process: bool
    no_cache: bool
    time_reference: bool
    compile_for: list[str]
    ray: str | None
    breakdown: bool
    verbose: bool
    as_json: bool


def run(arguments: dict[str, Any], started: dict[str, Worker]) -> int:
    """The exit status. `started` are the referees that have had a head start."""
    request = Request(**{name: arguments.pop(name) for name in Request.__annotations__})
    dataset = open_dataset(request.dataset)
    entries = _resolve(request, dataset)
    if not request.ray:
        warn_if_shared(request.devices)
    if request.watch:
        _watch(request, arguments, dataset, entries, started)
    try:
        with _runner(request, entries, started) as runner:
            return _evaluate(request, arguments, dataset, entries, runner)
    except KeyboardInterrupt:
        if request.ray:
            raise
        click.echo("interrupted; the same command with --resume skips the finished workloads", err=True)
        return 130


@dataclass(frozen=True)
class Entries:
    candidates: list[Entry]
    baselines: list[Entry]


def _resolve(request: Request, dataset: Dataset) -> Entries:
    candidates = resolve_entries(request.solutions, dataset, request.definitions)
    names = list(dict.fromkeys(entry.solution.definition for entry in candidates))
    baselines = resolve_baselines(request.baselines, dataset, names)
    for entry in [*candidates, *baselines]:
        warn(*entry.warnings)
    return Entries(candidates, baselines)


@contextmanager
def _runner(request: Request, entries: Entries, started: dict[str, Worker]) -> Iterator[Runner]:
    if request.ray:
        from harness.backends.ray import RayBackend

        with closing(RayBackend(request.ray)) as backend:
            yield backend.run
        return
    with Pool(request.devices, len(entries.candidates) + len(entries.baselines), started) as pool:
        yield pool.run


def _select(request: Request, dataset: Dataset, entries: Entries) -> list[Pair]:
    names = list(dict.fromkeys(entry.solution.definition for entry in entries.candidates))
    edges = edge_pairs(map(dataset.definition, names)) if request.edge_cases else []
    if request.edge_cases and not edges:
        warn("there are no edge cases for these definitions")
    prefixes = request.workloads
    ordinary = [
        p for p in prefixes if not (p.startswith("edge") and any(has_prefix(w.uuid, p) for _, w in edges))
    ]
    pairs = dataset.select(names, ordinary) if ordinary or not prefixes else []
    pairs = span_sizes(pairs) if request.quick else pairs
    pairs += [
        pair
        for pair in edges
        if not prefixes or any(has_prefix(pair[1].uuid, p) for p in prefixes if p not in ordinary)
    ]
    if not pairs:
        cause = f"no workloads for {', '.join(names)}"
        raise InputError(cause, path=dataset.label, remedy="`harness dataset list` shows what there is.")
    for name in names:
        if not dataset.workloads[name]:
            warn(f"{dataset.label} has no workloads for {name}")
    return pairs


def _evaluate(
    request: Request, settings: dict[str, Any], dataset: Dataset, entries: Entries, runner: Runner
) -> int:
    start = monotonic()
    for problem in dataset.problems:
        warn(f"skipped {problem}")
    chosen = Options(
        settings=settings,
        baselines=[entry.solution for entry in entries.baselines],
        fresh_process=request.fresh_process,
        time_reference=request.time_reference,
        use_cache=not request.no_cache,
        compile_for=request.compile_for,
    )
    jobs = plan(
        dataset, _select(request, dataset, entries), [entry.solution for entry in entries.candidates], chosen
    )
    finished = sweep(
        jobs,
        request.devices,
        dataset,
        entries=[*entries.baselines, *entries.candidates],
        runner=runner,
        fail_fast=request.fail_fast,
        resume=request.resume,
    )
    results = [result for _, outcome in finished for result in outcome.results]
    counts = {name: len(workloads) for name, workloads in dataset.workloads.items()}
    if request.as_json:
        facts = {
            "dataset": dataset.label,
            "revision": dataset.revision,
            "skipped": [str(problem) for problem in dataset.problems],
            "not_run": len(jobs) - len(finished),
            "elapsed_s": round(monotonic() - start, 3),
        }
        click.echo(to_json(results, counts, **facts))
    else:
        click.echo(
            render(results, dataset.label, counts, verbose=request.verbose, breakdown=request.breakdown)
        )
        if len(finished) < len(jobs):
            click.echo(f"Stopped at the first failure; {len(jobs) - len(finished)} not run.")
    return exit_status(results, skipped=bool(dataset.problems))


def _watch(
    request: Request, settings: dict[str, Any], dataset: Dataset, entries: Entries, started: dict[str, Worker]
) -> None:
    """Until Ctrl-C. The next run's processes start while the user edits."""
    with ExitStack() as stack:
        runner = stack.enter_context(_runner(request, entries, started))
        while True:
            seen = _file_times(entries.candidates)
            try:
                entries = _resolve(request, dataset)
                _evaluate(request, settings, dataset, entries, runner)
            except InputError as error:  # a half-written file must not end the watch
                click.echo(f"error: {printable(str(error))}", err=True)
            stack.close()
            runner = stack.enter_context(_runner(request, entries, {}))
            click.echo("Watching for changes; Ctrl-C stops.", err=True)
            while _file_times(entries.candidates) == seen:
                sleep(0.2)
            sleep(0.1)  # editors save in several steps


def _file_times(entries: Sequence[Entry]) -> dict[Path, int]:
    times = {}
    for file in (file for entry in entries for file in entry.files):
        with suppress(OSError):
            times[file] = file.stat().st_mtime_ns
    return times
