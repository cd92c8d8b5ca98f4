"""A SOL-ExecBench problem's folder, or a tree of them, as a dataset's records."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from harness.dataset.records import Place, Records
from harness.formats.definition import Definition
from harness.formats.errors import InputError
from harness.formats.files import jsonl_lines, parse_model, read_model, read_solution
from harness.formats.sol_execbench import DEFINITION, WORKLOADS, SolDefinition, SolWorkload
from harness.formats.workload import SafetensorsInput
from harness.model.problem import Problem, noting

_DEEPEST = 4  # the published tree has two levels; a folder named by mistake may be a whole disk


def problem_folders(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    if os.path.isfile(folder / DEFINITION):
        yield folder
    elif depth and os.path.isdir(folder) and os.access(folder, os.R_OK):
        for name in sorted(entry.name for entry in os.scandir(folder) if entry.is_dir()):
            if not name.startswith("."):
                yield from problem_folders(folder / name, depth - 1)


def read_problems(root: Path) -> Records:
    """Folders may repeat a problem, as when each holds a solution in another language."""
    records = Records()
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
            _read_workloads(root, folder, definition, records)
        except InputError as error:
            records.problems.append(replace(Problem.of("record", error), definition=owner))
    return records


def _read_workloads(root: Path, folder: Path, definition: Definition, records: Records) -> None:
    path, known = folder / WORKLOADS, {w.uuid: w for w in records.workloads[definition.name]}
    for line, text in jsonl_lines(path):
        try:
            workload = parse_model(text, SolWorkload, path, line).plain()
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


def _read_solution(path: Path, definition: Definition, records: Records) -> None:
    """For `name:NAME`. One that cannot be read is reported to whoever names its file."""
    with noting([]):
        solution = read_solution(path)
        if solution.definition == definition.name and solution.name not in records.solutions:
            records.solutions[solution.name], records.solution_places[solution.name] = solution, Place(path)


def _located(root: Path, folder: Path, written: str) -> str:
    """As SOL-ExecBench looks: under each root, the path less more and more of its leading folders."""
    parts = PurePosixPath(written).parts
    roots = [folder, root, *map(Path, filter(None, [os.environ.get("FLASHINFER_TRACE_DIR")]))]
    places = (base.joinpath(*parts[start:]) for base in roots for start in range(len(parts)))
    found = next(filter(os.path.isfile, places), folder / written)
    return str(found.relative_to(root) if found.is_relative_to(root) else found.absolute())
