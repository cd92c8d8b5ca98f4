"""Read a dataset folder's records. A bad file or line is noted and skipped, and the rest still loads."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from harness.files.reading import jsonl_lines, parse_model, read_text
from harness.formats.flashinfer.trace import Trace
from harness.formats.records import Place, Records, files_under
from harness.schema.definition import CONTEST_FORMAT, Definition
from harness.schema.errors import InputError, suggest
from harness.schema.problem import Problem, noting
from harness.schema.solution import Solution

SUFFIXES = {"definitions": ".json", "workloads": ".jsonl", "solutions": ".json", "traces": ".jsonl"}

Named = TypeVar("Named", Definition, Solution)


def read_records(root: Path) -> Records:
    records = Records()
    problems = records.problems
    records.definitions, records.definition_places = _read_named(root, "definitions", Definition, problems)
    records.workloads = {name: [] for name in records.definitions}
    _read_workloads(root, records)
    records.solutions, records.solution_places = _read_named(root, "solutions", Solution, problems)
    return records


def read_traces(root: Path, problems: list[Problem]) -> Iterator[tuple[Place, Trace]]:
    for path in _record_files(root, "traces", problems):
        yield from read_results(path, problems)


def read_results(path: Path, problems: list[Problem]) -> Iterator[tuple[Place, Trace]]:
    for place, trace in read_trace_file(path, problems):
        if trace.solution and trace.evaluation:
            yield place, trace
        else:
            remedy = 'Give it a "solution" and an "evaluation", or keep it under workloads/.'
            problems.append(Problem("record", "a workload, not a result", remedy).at(*place))


def read_trace_file(path: Path, problems: list[Problem]) -> Iterator[tuple[Place, Trace]]:
    """The good lines of a file of workloads or results."""
    with noting(problems):
        for number, text in jsonl_lines(path):
            try:
                yield Place(path, number), parse_model(text, Trace, path, number)
            except InputError as error:
                about = {"definition": _stated(text, "definition"), "workload": _stated(text, "uuid")}
                problems.append(Problem.of("record", error).at(path, error.line, **about))


def _stated(text: str, key: str) -> str | None:
    """What a record that cannot be read gives for this key, so that it counts only where it is missed."""
    found = re.search(rf'"{key}"\s*:\s*"([\w .:+-]+)"\s*[,}}]', text)
    return found[1] if found else None


def _record_files(root: Path, kind: str, problems: list[Problem]) -> Iterator[Path]:
    suffix = SUFFIXES[kind]
    for path in files_under(root / kind, problems):
        name = path.name.lower()
        if name.endswith(suffix):
            yield path
        elif kind != "solutions" and name.endswith((".json", ".jsonl", f"{suffix}.txt")):
            cause = f"not read, because files under {kind}/ must end in {suffix}"
            problems.append(Problem("record", cause, "Rename it, or move it.").at(path))


def _read_named(
    root: Path, kind: str, model: type[Named], problems: list[Problem]
) -> tuple[dict[str, Named], dict[str, Place]]:
    found: dict[str, Named] = {}
    places: dict[str, Place] = {}
    for path in _record_files(root, kind, problems):
        text = ""
        try:
            record = parse_model(text := read_text(path), model, path)
            if isinstance(record, Definition):
                record.source_format = CONTEST_FORMAT  # whatever the file says
            if record.name in found:
                cause = f'the name "{record.name}" is already taken by {places[record.name]}'
                raise InputError(cause, path=path, remedy="Rename or remove one of them.")
            found[record.name], places[record.name] = record, Place(path)
        except InputError as error:
            owner = _stated(text, "name" if model is Definition else "definition")
            problems.append(Problem.of("record", error).at(path, error.line, definition=owner))
    return found, places


def _read_workloads(root: Path, records: Records) -> None:
    def skip(place: Place, cause: str, remedy: str, definition: str, uuid: str | None = None) -> None:
        records.problems.append(Problem("record", cause, remedy, definition, uuid).at(*place))

    orphans: dict[tuple[Path, str], list[Place]] = defaultdict(list)
    files = _record_files(root, "workloads", records.problems)
    for place, trace in (line for path in files for line in read_trace_file(path, records.problems)):
        key = (trace.definition, trace.workload.uuid)
        if not trace.is_bare_workload:
            remedy = 'Move it to traces/, or set its "solution" and "evaluation" to null.'
            skip(place, "a line under workloads/ holds a result", remedy, *key)
        elif trace.definition not in records.definitions:
            orphans[place.path, trace.definition].append(place)
        elif key in records.workload_places:
            cause = f'the uuid "{trace.workload.uuid}" is already taken by {records.workload_places[key]}'
            skip(place, cause, "Give it a new uuid, or remove the line.", *key)
        else:
            records.workloads[trace.definition].append(trace.workload)
            records.workload_places[key] = place
    for (_, name), places in orphans.items():
        others = f" (and {len(places) - 1} more in this file)" if len(places) > 1 else ""
        remedy = suggest(name, records.definitions, "Add it under definitions/, or mend its file.")
        skip(places[0], f'no definition "{name}" for this workload{others}', remedy, name)
