"""`harness submit`."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import say, warn
from harness.cli.sweep import sweep
from harness.dataset.load import Dataset, open_dataset
from harness.evaluation.plan import Options, plan
from harness.formats.errors import InputError
from harness.formats.text import counted, one_line
from harness.model.result import Result
from harness.render.evaluation import render
from harness.solutions.entry import Entry
from harness.solutions.pack import PACKED
from harness.solutions.resolve import CONTEST_KERNELS, resolve_entries
from harness.submission.layout import Layout, lay_out
from harness.submission.repository import Repository
from harness.submission.review import Review, require_one_each, review


@click.command("submit")
@click.argument("arguments", metavar="[SOLUTION]...", nargs=-1)
@click.option(
    "--repo",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="The git repository; it is made if there is none.",
)
@click.option("--tag", required=True, metavar="TAG", help="A new tag, such as submission-v1.")
@click.option("--push", is_flag=True, help="Push the tag and the current branch.")
@click.option("--remote", default="origin", metavar="NAME", help="Where --push goes. Default: origin.")
@click.option("--dry-run", is_flag=True, help="Check and evaluate, and leave the repository as it is.")
@options.dataset
@options.definitions
@options.devices
@click.option("--fresh-process", is_flag=True, help="A new process for each workload, as in the contest.")
@click.option("--packed", is_flag=True, help=f"Also commit {PACKED}, which the contest reads as it is.")
@click.option(
    "--allow-unjudged",
    is_flag=True,
    help="Go on when workloads cannot be judged here. A failure still stops it.",
)
def command(
    arguments: tuple[str, ...],
    repo: Path,
    tag: str,
    push: bool,
    remote: str,
    dry_run: bool,
    dataset: str | None,
    definitions: tuple[str, ...],
    devices: list[str],
    fresh_process: bool,
    packed: bool,
    allow_unjudged: bool,
) -> None:
    """Lay entries out as the contest reads them, check its rules, evaluate them, then commit and tag.

    What is evaluated is what the contest would pack from the tag. Any failure stops it before the
    repository is touched. No tag is ever moved, and your other changes stay as they are.
    """
    data = open_dataset(dataset)
    entries = _entries(arguments, data, definitions)
    repository = Repository(repo)
    repository.check_tag(tag, remote if push else None)
    layout = lay_out(entries, repository, packed=packed)
    found = review(layout, repository, data)
    reviewed = repository.root / PACKED
    warn(*(w for entry in entries for w in entry.warnings if Path(w.path or "").resolve() != reviewed))
    warn(*(problem for problem in found.problems if not problem.fatal))
    if faults := [problem for problem in found.problems if problem.fatal]:
        warn(*faults, label="error")
        raise _stop(f"{counted(len(faults), 'fault')} against the contest's rules", 1)
    repository.require_writable(layout.written)

    results = _evaluate(found.artefacts, data, devices, fresh_process)
    _require_passes(results, data, allow_unjudged)
    say("")
    for line in (
        *_contents(layout, found),
        "Not verified:",
        *_unverified(found, results, data, fresh_process),
    ):
        say(one_line(line))
    if dry_run:
        say(f"Dry run: would commit these and tag {tag}{f', then push to {remote}' * push}.")
        return
    solutions = [entry.solution for entry in found.artefacts]
    listing = "".join(
        one_line(f"{s.definition}: {s.name}, source digest {s.digest[:12]}") + "\n" for s in solutions
    )
    commit = repository.commit_and_tag(
        layout.changes, layout.written, tag, f"Submit {tag}\n\n{listing}", solutions[0].author
    )
    say(f"Tagged {commit[:12]} as {tag} in {repository.root}")
    if push:
        repository.push(remote, tag)
        say(f"Pushed to {remote}. If the repository is private, flashinfer-bot needs read access to it.")
    else:
        say("To send it to the contest:")
        if remote not in repository.remotes():
            say(f"  {shlex.join(['git', '-C', str(repo), 'remote', 'add', remote, 'URL'])}")
        say(f"  {shlex.join(['git', '-C', str(repo), 'push', remote, tag])}")


def _entries(arguments: Sequence[str], dataset: Dataset, definitions: Sequence[str]) -> list[Entry]:
    entries = resolve_entries(arguments, dataset, [dataset.definition(name).name for name in definitions])
    in_contest = [e for e in entries if e.argument != "bundled" or e.solution.definition in CONTEST_KERNELS]
    entries = entries if definitions else in_contest or entries
    require_one_each(entries)
    for entry in entries:
        if not dataset.workloads[name := entry.solution.definition]:
            remedy = "Pass --dataset with one that has some."
            raise InputError(f"no workloads to evaluate {name} on", path=dataset.label, remedy=remedy)
    return entries


def _evaluate(
    artefacts: list[Entry], dataset: Dataset, devices: list[str], fresh_process: bool
) -> list[Result]:
    warn(*dataset.problems, label="skipped")
    solutions = [entry.solution for entry in artefacts]
    pairs = dataset.select(solution.definition for solution in solutions)
    jobs = plan(dataset, pairs, solutions, Options(fresh_process=fresh_process))
    results = [
        result
        for _, outcome in sweep(jobs, devices, dataset, entries=artefacts)
        for result in outcome.results
    ]
    click.echo(
        render(results, dataset.label, {name: len(listed) for name, listed in dataset.workloads.items()})
    )
    return results


def _require_passes(results: list[Result], dataset: Dataset, allow_unjudged: bool) -> None:
    if failures := sum(result.verdict == "fail" for result in results):
        raise _stop(f"{counted(failures, 'workload')} failed", 1)
    if refusals := sum(r.verdict == "pass" and r.official not in ("PASSED", None) for r in results):
        raise _stop(f"the official judge would refuse {counted(refusals, 'workload')}", 1)
    if not allow_unjudged and (dataset.problems or any(result.verdict != "pass" for result in results)):
        raise _stop(
            "some workloads could not be read or judged here (--allow-unjudged goes on without them)", 3
        )


def _stop(reason: str, status: int) -> click.exceptions.Exit:
    say(f"Stopped: {reason}. Nothing was committed or tagged.", err=True)
    return click.exceptions.Exit(status)


def _contents(layout: Layout, found: Review) -> Iterator[str]:
    yield "Entries in the tag:"
    artefacts = {entry.solution.definition: entry.solution for entry in found.artefacts}
    for path, entry in layout.configs.items():
        solution = artefacts[entry.solution.definition]
        sources = counted(len(solution.sources), "source")
        place = PACKED if PACKED in layout.changes else path
        yield f"  {place}: {solution.name}, {sources}, digest {solution.digest[:8]}"
    for entry in found.others:
        yield f"  {entry.solution.name}, for {entry.solution.definition}, as it was committed before"


def _unverified(found: Review, results: list[Result], dataset: Dataset, fresh_process: bool) -> Iterator[str]:
    environments = [result.environment for result in results]
    if all(environment.device == "cpu" for environment in environments):
        yield "  - speed, and that it builds and runs on a GPU: this ran on the CPU"
    elif other := {e.hardware for e in environments if "B200" not in e.hardware.split()}:
        yield f"  - speed and behaviour on the contest's B200: this ran on {', '.join(sorted(other))}"
    if unjudged := sum(result.verdict != "pass" for result in results):
        yield f"  - {unjudged} of {counted(len(results), 'workload')}, which could not be judged"
    if dataset.problems:
        yield f"  - {counted(len(dataset.problems), 'record')} of the dataset, which could not be read"
    if dataset.spec == "bundled":
        yield "  - the contest's own workloads: this ran the bundled samples (see --dataset)"
    if not fresh_process:
        yield "  - a fresh process for each workload (see --fresh-process)"
    for entry in found.others:
        yield f"  - {entry.solution.name}, which was checked against the rules but not evaluated"
    yield "  - that no real work is done on the CPU, and that the judge has every package that is imported"
