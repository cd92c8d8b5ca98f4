"""From entries to a tag. What is evaluated is what the contest would pack from it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.contest.rules import CONTEST_KERNELS
from harness.contest.scoring import standing
from harness.dataset.load import Dataset
from harness.evaluation import loop
from harness.evaluation.engine import Engine
from harness.evaluation.evaluate import Evaluation
from harness.evaluation.flags import Submit, checked
from harness.evaluation.plan import plan
from harness.formats.errors import InputError
from harness.formats.files import AnyPath
from harness.formats.text import counted, one_line
from harness.solutions.entry import Entry
from harness.solutions.pack import PACKED
from harness.solutions.resolve import resolve_entries
from harness.submission.layout import Layout, lay_out
from harness.submission.repository import Repository
from harness.submission.review import Review, require_one_each, review

log = logging.getLogger("harness")


@dataclass
class Submission:
    flags: Mapping[str, Any]
    repository: Repository
    layout: Layout
    review: Review
    evaluation: Evaluation | None = None
    stopped: tuple[str, int] | None = None  # why, and the exit status
    commit: str | None = None


def submit(engine: Engine, arguments: Sequence[AnyPath], given: Mapping[str, Any]) -> Submission:
    flags = checked(Submit, given, remote="origin")
    dataset, tag = engine.dataset(flags), flags["tag"]
    entries = _entries(list(map(str, arguments)), dataset, flags["definitions"])
    repository = Repository(flags["repo"])
    repository.check_tag(tag, flags["remote"] if flags.get("push") else None)
    layout = lay_out(entries, repository, packed=flags.get("packed", False))
    found = review(layout, repository, dataset)
    submission = Submission(flags, repository, layout, found)
    reviewed = repository.root / PACKED
    warnings = [w for entry in entries for w in entry.warnings if Path(w.path or "").resolve() != reviewed]
    for warning in (*warnings, *(problem for problem in found.problems if not problem.fatal)):
        log.warning(warning)
    if faults := sum(problem.fatal for problem in found.problems):
        submission.stopped = f"{counted(faults, 'fault')} against the contest's rules", 1
        return submission
    repository.require_writable(layout.written)

    solutions = [entry.solution for entry in found.artefacts]
    jobs = plan(dataset, dataset.select(s.definition for s in solutions), solutions, flags=flags)
    submission.evaluation = Evaluation(
        dataset, loop.results_of(loop.run(engine, jobs, dataset, found.artefacts))
    )
    submission.stopped = _obstacle(submission.evaluation, flags.get("allow_unjudged", False))
    if submission.stopped or flags.get("dry_run"):
        return submission
    lines = (one_line(f"{s.definition}: {s.name}, source digest {s.digest[:12]}") for s in solutions)
    message = "\n".join([f"Submit {tag}", "", *lines, ""])
    submission.commit = repository.commit_and_tag(
        layout.changes, layout.written, tag, message, solutions[0].author
    )
    if flags.get("push"):
        repository.push(flags["remote"], tag)
    return submission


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


def _obstacle(evaluation: Evaluation, allow_unjudged: bool) -> tuple[str, int] | None:
    standings = Counter(map(standing, evaluation.results))
    if standings["failed"]:
        return f"{counted(standings['failed'], 'workload')} failed", 1
    if standings["refused"]:
        return f"the official judge would refuse {counted(standings['refused'], 'workload')}", 1
    if not allow_unjudged and (standings["unjudged"] or evaluation.dataset.problems):
        return "some workloads could not be read or judged here (--allow-unjudged goes on without them)", 3
    return None
