"""A SOL-ExecBench problem's folder, or a tree of them, as a dataset's records."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Any

from harness.files.reading import (
    MAX_FILE_BYTES,
    jsonl_lines,
    parse_json,
    parse_model,
    read_model,
    read_source,
    read_text,
)
from harness.formats.records import Place, Records
from harness.formats.sol_execbench.models import DEFINITION, WORKLOADS, SolDefinition, SolWorkload
from harness.schema.definition import Definition
from harness.schema.errors import InputError, suggest
from harness.schema.problem import Problem, noting
from harness.schema.solution import Solution
from harness.schema.workload import SafetensorsInput, Tolerance

_DEEPEST = 4  # the published tree has two levels; a folder named by mistake may be a whole disk


def problem_folders(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    """Also one whose files are misspelt or half there, so that reading it names the fault."""
    if os.path.isfile(folder / DEFINITION):
        yield folder
    elif os.path.isdir(folder) and os.access(folder, os.R_OK):
        items = sorted(
            (item for item in os.scandir(folder) if not item.name.startswith(".")), key=lambda i: i.name
        )
        files = [item.name.lower() for item in items if not item.is_dir()]
        below = (folder / item.name for item in items if depth and item.is_dir())
        inner = [problem for place in below for problem in problem_folders(place, depth - 1)]
        if not inner and any(get_close_matches(name, files, cutoff=0.85) for name in (DEFINITION, WORKLOADS)):
            yield folder
        yield from inner


def read_problems(root: Path) -> Records:
    """Folders may repeat a problem, as when each holds a solution in another language."""
    records = Records()
    stray: dict[str, Problem] = {}  # each once, where it first stands
    for folder in problem_folders(root):
        owner = folder.name
        try:
            definition = read_model(path := folder / DEFINITION, SolDefinition).plain()
            owner = definition.name
            first = records.definitions.setdefault(definition.name, definition)
            place = records.definition_places.setdefault(definition.name, Place(path))
            if first.digest != definition.digest:
                cause = f'the name "{definition.name}" is already taken by {place}'
                raise InputError(cause, path=path, remedy="Rename one, or give --dataset a single problem.")
            records.workloads.setdefault(definition.name, [])
            for file in sorted(folder.glob("solution*.json")):
                _read_solution(file, definition, records)
            _read_workloads(root, folder, definition, records, stray)
        except InputError as error:
            records.problems.append(replace(Problem.of("record", error), definition=owner))
    for problem in stray.values():
        logging.getLogger("harness").warning(problem)
    return records


def solution_from(record: Any, path: Path) -> Solution | None:
    """None unless it has this format's `languages`. A source without content lies beside the file."""
    match record:
        case {"spec": {"languages": _}, "sources": [*sources]}:
            bare = [source for source in sources if isinstance(source, dict) and not source.get("content")]
            if not bare:
                return read_model(path, Solution)
            for source in bare:
                source["content"] = "?"
            parse_model(json.dumps(record), Solution, path)  # so that no path outside the folder is opened
            for source in bare:
                source["content"] = read_source(path.parent / source["path"], MAX_FILE_BYTES)
            return parse_model(json.dumps(record), Solution, path)
    return None


def _read_workloads(
    root: Path, folder: Path, definition: Definition, records: Records, stray: dict[str, Problem]
) -> None:
    path, known = folder / WORKLOADS, {w.uuid: w for w in records.workloads[definition.name]}
    for line, text in jsonl_lines(path):
        try:
            workload = parse_model(text, SolWorkload, path, line).plain()
            for problem in _stray_keys(parse_json(text, path, line)):
                stray.setdefault(problem.message, problem.at(path, line))
            for source in workload.inputs.values():
                if isinstance(source, SafetensorsInput):
                    source.path = _located(root, folder, source.path)
            key = definition.name, workload.uuid
            if known.setdefault(workload.uuid, workload) is workload:
                records.workloads[definition.name].append(workload)
                records.workload_places[key] = Place(path, line)
            elif known[workload.uuid] != workload:
                cause = f'the uuid "{workload.uuid}" is already taken by {records.workload_places[key]}'
                raise InputError(cause, remedy="Give it a new uuid, or remove the line.")
        except InputError as error:
            records.problems.append(Problem.of("record", error).at(path, line, definition=definition.name))


def _stray_keys(record: dict[str, Any]) -> Iterator[Problem]:
    """SOL-ExecBench drops these in silence, and its verdict is the one to give. So they only warn."""
    known = list(Tolerance.model_fields)
    misplaced = [key for key in record if key != "tolerance" and suggest(key, ["tolerance", *known])]
    for key in (*misplaced, *(key for key in record.get("tolerance", ()) if key not in known)):
        cause = f'the key "{key}" has no effect, here or on any other line: the default tolerance stands'
        yield Problem(
            "ignored-key", cause, f'The keys of "tolerance" are {", ".join(known)}.', severity="warning"
        )


def _read_solution(path: Path, definition: Definition, records: Records) -> None:
    """For `name:NAME`. One that cannot be read is reported to whoever names its file."""
    with noting([]):
        solution = solution_from(parse_json(read_text(path), path), path) or read_model(path, Solution)
        if solution.definition == definition.name and solution.name not in records.solutions:
            records.solutions[solution.name], records.solution_places[solution.name] = solution, Place(path)


def _located(root: Path, folder: Path, written: str) -> str:
    """As SOL-ExecBench looks: under each root, the path less more and more of its leading folders."""
    parts = PurePosixPath(written).parts
    roots = [folder, root, *map(Path, filter(None, [os.environ.get("FLASHINFER_TRACE_DIR")]))]
    places = (base.joinpath(*parts[start:]) for base in roots for start in range(len(parts)))
    found = next(filter(os.path.isfile, places), folder / written)
    return str(found.relative_to(root) if found.is_relative_to(root) else found.absolute())
