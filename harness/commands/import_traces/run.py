"""Official trace files, into the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.files.reading import AnyPath, missing_path
from harness.files.text import counted
from harness.formats.flashinfer.records import read_results
from harness.render.report import Report
from harness.results.store.results import Store
from harness.schema.errors import InputError
from harness.schema.problem import Problem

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


def import_traces(files: Sequence[Path], store: Store) -> Imported:
    """Every good line goes in once, so mend the bad ones and import again."""
    outcome = Imported()
    for file in files:
        problems_before = len(outcome.problems)
        traces = [trace for _, trace in read_results(file, outcome.problems)]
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


def report(imported: Imported) -> Report:
    problems = imported.problems
    unread = f"; {len(problems)} could not be read" if problems else ""
    line = f"Imported {counted(imported.added, 'result')}; {imported.known} already in the store{unread}."
    return Report(lambda: [line], dict, 2 if problems else 0, remarks=[f"error: {p}" for p in problems[:10]])
