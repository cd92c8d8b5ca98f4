"""Running jobs for a command: a progress bar, warnings, and every result stored as it arrives."""

import sqlite3
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from harness.backends.local import run_jobs
from harness.cli.output import warn
from harness.contest.summary import attach_baseline
from harness.dataset.load import Dataset
from harness.evaluation.replay import replay_command
from harness.formats.errors import InputError
from harness.formats.text import counted, one_line
from harness.gpu.devices import hardware_name, other_programs
from harness.model.job import Job
from harness.model.result import Outcome, ReferenceReport, Result
from harness.solutions.entry import Entry
from harness.store import Store

Finished = tuple[Job, Outcome]
Runner = Callable[[Sequence[Job]], Generator[Finished, None, None]]

_STORE_ERRORS = (InputError, OSError, sqlite3.Error)
# Their remedies, --timeout, --fresh-process and a free GPU, are no part of a result's key.
_WORTH_ANOTHER_TRY = ("timeout", "reference-timeout", "stale-state", "out-of-memory")


def warn_if_shared(devices: Sequence[str]) -> None:
    """Call it before our own processes take the GPU."""
    for device in devices:
        if programs := other_programs(device):
            warn(f"{device} is in use by {', '.join(programs[:3])}; times will be too long and noisy")


def sweep(
    jobs: Sequence[Job],
    devices: Sequence[str],
    dataset: Dataset,
    *,
    entries: Sequence[Entry] = (),
    runner: Runner | None = None,
    fail_fast: bool = False,
    resume: bool = False,
) -> list[Finished]:
    """Outcomes in the jobs' order. `entries` give results their provenance and a replay command."""
    outcomes = _stored_outcomes(jobs, hardware_name(devices[0])) if resume else {}
    waiting = [job for job in jobs if id(job) not in outcomes]
    if resume:
        click.echo(f"Resuming: {len(outcomes)} of {counted(len(jobs), 'workload')} already done.", err=True)
    if waiting and not runner:
        warn_if_shared(devices)
    running = runner(waiting) if runner else run_jobs(waiting, devices)
    with closing(running), _keeper(dataset, entries) as keep, _progress(len(waiting)) as advance:
        for job, outcome in running:
            attach_baseline(outcome.results)
            if outcome.results and job.task == "judge":
                keep(job, outcome)
            outcomes[id(job)] = outcome
            advance(job)
            if fail_fast and any(r.verdict == "fail" and r.role == "candidate" for r in outcome.results):
                break
    return [(job, outcomes[id(job)]) for job in jobs if id(job) in outcomes]


def _stored_outcomes(jobs: Sequence[Job], hardware: str) -> dict[int, Outcome]:
    """By id of job. A job is redone whole, so that a candidate and its baseline are always timed together."""
    outcomes = {}
    with Store.open(create=False) as store:
        for job in jobs:
            found = [store.find(job.digests(s), hardware, s.name, job.workload.uuid) for s in job.entrants]
            results = [result for result in found if result and _is_settled(job, result)]
            if (
                len(results) == len(found)
                and _ran_together(job, results)
                and not job.compile_for
                and not job.fault
            ):
                for solution, result in zip(job.entrants, results, strict=True):
                    result.role = "baseline" if solution is job.baseline else "candidate"
                attach_baseline(results)
                valid = all(result.verdict != "invalid" for result in results)
                outcomes[id(job)] = Outcome(
                    reference=ReferenceReport(verdict="pass" if valid else "invalid"), results=results
                )
    return outcomes


def _is_settled(job: Job, result: Result) -> bool:
    """Whether running it again could add nothing."""
    if result.verdict == "error" or any(finding.code in _WORTH_ANOTHER_TRY for finding in result.findings):
        return False
    return bool(result.reference_latency_ms) or not job.time_reference


def _ran_together(job: Job, results: Sequence[Result]) -> bool:
    """Whether the candidates were timed beside this very result of the baseline, which comes last."""
    last = results[-1] if job.baseline else None
    return not last or all(
        (result.baseline, result.baseline_latency_ms) == (last.solution, last.latency_ms)
        for result in results[:-1]
    )


@contextmanager
def _keeper(dataset: Dataset, entries: Sequence[Entry]) -> Iterator[Callable[[Job, Outcome], None]]:
    """A store that cannot be written costs the record, not the run."""
    known = {(entry.solution.name, entry.solution.digest): entry for entry in entries}
    store: Store | None = None
    broken = False

    def keep(job: Job, outcome: Outcome) -> None:
        nonlocal store, broken
        for solution, result in zip(job.entrants, outcome.results, strict=True):
            entry = known.get((solution.name, result.digests.solution))
            if entry:
                result.replay = replay_command(job, entry.argument, dataset.spec, result.environment.device)
            if broken:
                continue
            try:
                store = store or stack.enter_context(Store.open())
                store.add(
                    result,
                    solution,
                    job.workload,
                    dataset=dataset.spec,
                    revision=dataset.revision,
                    commit=entry.commit if entry else None,
                    licence=entry.licence if entry else None,
                )
            except _STORE_ERRORS as error:
                broken = True
                warn(f"results are not being stored: {error}")

    with ExitStack() as stack:
        yield keep


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Job], None]]:
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=total)
        yield lambda job: bar.update(task, advance=1, description=one_line(job.definition.name))
