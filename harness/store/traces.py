"""Official trace files, into the store and out of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.dataset.records import read_trace_file
from harness.formats.errors import InputError, suggest
from harness.formats.files import missing_path
from harness.formats.trace import Trace
from harness.formats.workload import Workload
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
        elif isinstance(record := store.details(m.id), Trace):
            yield record
        elif record.edge_case is not None or record.settings.normalize_keys:
            skipped["on inputs other than the workload's"] += 1
        elif trace := trace_of(record, Workload.model_validate_json(snapshot.workloads[m.workload].body)):
            yield trace
        else:
            skipped["with no official status, or no time"] += 1
