"""Which workloads an update calls for, run on both of its sides."""

from collections.abc import Sequence

from harness.commands.regress import Regress
from harness.commands.regress.events import Regression, compare
from harness.dataset.load import matching
from harness.dataset.revisions.diff import Diff, diff
from harness.dataset.revisions.lock import open_revisions
from harness.dataset.revisions.matching import Match
from harness.dataset.revisions.observation import DIGEST_LENGTH
from harness.engine.engine import Engine
from harness.engine.options import Overrides
from harness.engine.revisions import Recorder, entrants_of
from harness.schema.errors import InputError, suggest
from harness.solutions.entry import Entry


def regress(engine: Engine, options: Regress) -> Regression:
    before, after, locked_seed = open_revisions(options.old, options.new, options.definitions)
    if options.solutions and after.dataset is None:
        raise InputError(
            "a solution cannot be run on a lock file", path=options.new, remedy="Give the lock file as OLD."
        )
    named = [name for name in options.definitions if name in after.definitions]
    entrants = entrants_of(options.solutions, after.dataset, named) if after.dataset else []
    if entrants and not any(entrant.solution.definition in after.definitions for entrant in entrants):
        cause = f"no solution given is for a definition that is compared: {', '.join(after.definitions)}"
        raise InputError(cause, remedy="Lock the dataset again, with these solutions.")
    found = diff(before, after)
    matches = _to_run(found, entrants, options.workloads)
    recorder = Recorder(engine, Overrides(seed=locked_seed or 0) | options.settings)
    # A removed workload is run only to say how its definition fared before.
    living = {match.entry.definition for match in matches if match.new}
    news = [match.new for match in matches if match.new]
    recorder.references(before, [m.old for m in matches if m.old and m.old.definition in living])
    recorder.references(after, news)
    recorder.solutions(before, [match.old for match in matches if match.old and match.new], entrants)
    recorder.solutions(after, news, entrants)
    return compare(found, matches, options.tolerance)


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
        if id(match) in affected
        or match.reads_outside
        or (found.old.dataset is None and _has_other_solution(match, entrants))
        if not prefixes or any(entry.uuid in chosen for entry in (match.old, match.new) if entry)
    ]
