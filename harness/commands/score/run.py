"""A batch is one evaluation of its distinct candidates, shared out again among its sources."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from harness.commands.evaluate import Evaluate
from harness.commands.evaluate.evaluation import Evaluation
from harness.commands.evaluate.run import evaluate_entries
from harness.commands.score import ScoreBatch
from harness.commands.score.scored import Scored
from harness.dataset.load import Dataset
from harness.engine.any_operator import dataset_of
from harness.engine.engine import Engine
from harness.files.reading import missing_path
from harness.schema.errors import InputError
from harness.schema.result import Result
from harness.schema.solution import Solution
from harness.schema.source import Source
from harness.solutions.entry import Entry
from harness.solutions.pack import kept_copy
from harness.solutions.resolve import BARE_SUFFIXES, resolve_entries


def score(engine: Engine, options: ScoreBatch) -> list[Scored]:
    dataset, options = dataset_of(engine, options, forward_too=True)
    names = options.definitions or (list(dataset.definitions) if len(dataset.definitions) == 1 else [])
    sources = [Source(x, language=options.language) if isinstance(x, str) else x for x in options.sources]
    for source in sources:
        _check_request(source, dataset, names)
    packed = [_entries(source, dataset, names) for source in sources]
    distinct = {_key(e): e for entries in packed if isinstance(entries, list) for e in reversed(entries)}
    run = Evaluation(dataset, [])
    if distinct:
        candidates = list(distinct.values())
        run = evaluate_entries(
            engine, _evaluation(options), dataset, candidates, baseline_once=engine.has_one_device
        )
    found: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in run.in_role("candidate"):
        found[result.solution, result.digests.solution].append(_blamed(result))
    unsound = [result for result in run.in_role("baseline") if result.verdict != "pass"][:1]

    def scored(entries: list[Entry] | InputError) -> Scored:
        if isinstance(entries, InputError):
            return Scored(Evaluation(dataset, []), entries)
        results = [result for entry in entries for result in found[_key(entry)]]
        return Scored(replace(run, results=[*results, *unsound], entries=entries, not_run=0))

    return list(map(scored, packed))


def _check_request(source: object, dataset: Dataset, definitions: Sequence[str]) -> None:
    """The caller's own mistakes are raised, since a reward of 0 would teach the wrong thing."""
    if isinstance(source, os.PathLike) and not os.path.exists(source):
        raise missing_path(Path(source), "solution", "Check the path.")
    named = getattr(source, "definition", None)
    if not (named or definitions or isinstance(source, os.PathLike)):
        raise InputError("the batch names no definition", remedy="Add definition=NAME, or a reference.")
    for name in [named] if named else definitions:
        dataset.definition(name)
    if named and definitions and named not in definitions:
        raise InputError(f"a source is for {named}", remedy="Add that definition, or leave them all out.")
    if isinstance(source, os.PathLike) and not definitions and Path(source).suffix.lower() in BARE_SUFFIXES:
        raise InputError("a bare file names no definition", path=source, remedy="Add --definition NAME.")


def _entries(source: object, dataset: Dataset, definitions: Sequence[str]) -> list[Entry] | InputError:
    try:
        if isinstance(source, Solution):
            return [Entry(source, kept_copy(source))]
        return resolve_entries([source], dataset, definitions)  # type: ignore[list-item]
    except InputError as error:
        return error


def _key(entry: Entry) -> tuple[str, str]:
    return entry.solution.name, entry.solution.digest


def _evaluation(options: ScoreBatch) -> Evaluate:
    shared = {field.name for field in fields(Evaluate)} & {field.name for field in fields(options)}
    baselines = options.baselines or ([] if options.as_traces else ["reference"])
    given = {name: getattr(options, name) for name in shared}
    given |= {"baselines": baselines, "time_reference": options.as_traces}
    return Evaluate(**given, budget=0)  # a reward has no use for an interval


def _blamed(result: Result) -> Result:
    """`evaluate` takes a package that it has never heard of for one that the user has yet to install."""
    for finding in result.findings:
        if finding.package and result.verdict == "error":
            result.verdict, result.official = "fail", "COMPILE_ERROR"
            finding.code, finding.message = "build-error", f"there is no package `{finding.package}`"
    return result
