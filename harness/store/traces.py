"""Official trace files, into the store and out of it."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TextIO

from harness.dataset.records import read_trace_file
from harness.formats.errors import InputError, suggest
from harness.formats.files import AnyPath, missing_path
from harness.formats.text import counted
from harness.formats.trace import Trace
from harness.formats.workload import Workload
from harness.formats.writing import replacing
from harness.model.problem import Problem
from harness.store.convert import trace_of
from harness.store.results import Store

_BATCH = 2000  # traces in a transaction, so that a running evaluation never waits long to store its own


@dataclass
class Imported:
    added: int = 0
    known: int = 0
    problems: list[Problem] = field(default_factory=list)


def trace_files(path: Path) -> list[Path]:
    """A file, or every .jsonl in a folder; of a dataset, only those under traces/."""
    if not path.exists():
        raise missing_path(path)
    if not path.is_dir():
        return [path]
    is_dataset = (path / "traces").is_dir() or (path / "workloads").is_dir()
    files = sorted((path / "traces" if is_dataset else path).rglob("*.jsonl"))
    if not (files := [file for file in files if not file.name.startswith(".")]):
        raise InputError("no trace files in this folder", path=path, remedy="Traces are .jsonl files.")
    return files


def import_paths(paths: Sequence[AnyPath]) -> Imported:
    files = [file for path in paths for file in trace_files(Path(path))]
    with Store.open() as store:
        return import_traces(files, store)


def export_to(
    out: AnyPath | TextIO, definitions: Sequence[str], solutions: Sequence[str]
) -> tuple[int, list[Problem]]:
    """How many were written, and the store's damaged rows."""
    if isinstance(out, str | PathLike) and Path(out).is_file():  # a record that people append to
        raise InputError("this file exists already", path=out, remedy="Name a new one.")
    skipped: Counter[str] = Counter()
    with Store.open(create=False) as store:
        traces, count = export_traces(store, definitions, solutions, skipped), 0
        if first := next(traces, None):
            with replacing(Path(out)) if isinstance(out, str | PathLike) else nullcontext(out) as stream:
                for trace in chain([first], traces):
                    print(trace.model_dump_json(), file=stream)
                    count += 1
    for reason, number in skipped.items():
        logging.getLogger("harness").info(f"Left out {counted(number, 'result')} {reason}.")
    if not count:
        if store.problems:
            raise store.problems[0].as_error()
        raise InputError("no stored results to export", remedy="`harness leaderboard` shows what is stored.")
    return count, store.problems


def import_traces(files: Sequence[Path], store: Store) -> Imported:
    """Every good line goes in once, so mend the bad ones and import again."""
    outcome = Imported()
    for file in files:
        traces, problems_before = [], len(outcome.problems)
        for place, trace in read_trace_file(file, outcome.problems):
            if trace.solution and trace.evaluation:
                traces.append(trace)
            else:
                remedy = 'A result has a "solution" and an "evaluation".'
                outcome.problems.append(Problem("record", "a workload, not a result", remedy).at(*place))
        if not traces and len(outcome.problems) == problems_before:
            outcome.problems.append(
                Problem("record", "the file is empty", "Name a file of results.").at(file)
            )
        source = str(file.absolute())
        for start in range(0, len(traces), _BATCH):
            with store.batch():
                added = [store.add_trace(trace, source) for trace in traces[start : start + _BATCH]]
            outcome.added += added.count(True)
            outcome.known += added.count(False)
    return outcome


def export_traces(
    store: Store, definitions: Sequence[str], solutions: Sequence[str], skipped: Counter[str]
) -> Iterator[Trace]:
    """Counts in `skipped`, by reason, the selected results that the official format cannot tell truly."""
    snapshot = store.snapshot()
    versions = [snapshot.solutions[m.solution] for m in snapshot.measurements]
    for kind, asked, stored in (
        ("definition", definitions, {version.definition for version in versions}),
        ("solution", solutions, {version.name for version in versions}),
    ):
        for name in asked:
            if name not in stored:
                remedy = suggest(name, stored, "`harness leaderboard` shows what is stored.")
                raise InputError(f'no stored result is for the {kind} "{name}"', remedy=remedy)
    latest = {(version.name, version.definition): version.digest for version in versions if version.digest}
    for m, version in zip(snapshot.measurements, versions, strict=True):
        if (definitions and version.definition not in definitions) or (
            solutions and version.name not in solutions
        ):
            continue
        if version.digest and version.digest != latest[version.name, version.definition]:
            skipped["of an earlier version, which a trace could not tell from the last"] += 1
        elif (record := store.details(m.id)) is None:
            continue
        elif isinstance(record, Trace):
            yield record
        elif record.edge_case is not None or record.settings.normalize_keys:
            skipped["on inputs other than the workload's"] += 1
        elif record.settings.sol_tolerance:
            skipped["by SOL-ExecBench's rule, which is not the contest's"] += 1
        elif trace := trace_of(record, Workload.model_validate_json(snapshot.workloads[m.workload].body)):
            yield trace
        else:
            skipped["with no official status, or no time"] += 1
