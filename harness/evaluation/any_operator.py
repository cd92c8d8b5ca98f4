"""An operator given as `--reference`, `--input` and `--axis`. It becomes a dataset like any other."""

import atexit
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import home
from harness.dataset.draft import Draft, alone, draft
from harness.dataset.load import Dataset
from harness.dataset.notation import parse_axes, parse_input
from harness.dataset.records import Records, read_records
from harness.dataset.writing import blob_place, put_blob, put_definition, put_workloads
from harness.evaluation import loop
from harness.evaluation.engine import Engine
from harness.evaluation.flags import Add, checked
from harness.evaluation.plan import plan
from harness.formats.definition import Definition
from harness.formats.errors import InputError
from harness.formats.files import AnyPath
from harness.formats.scratch import scratch_folder, temporary_path
from harness.formats.text import axes_text, encodable
from harness.formats.workload import SafetensorsInput, Workload

log = logging.getLogger("harness")


@dataclass(frozen=True)
class Added:
    folder: Path
    definition: Definition
    workloads: list[Workload]
    new: int  # how many of them the folder lacked


def dataset_of(engine: Engine, flags: dict[str, Any]) -> Dataset:
    """The one that checked flags name or describe. If they describe one, they then name its definition."""
    if "reference" not in flags and not flags.get("inputs"):
        return engine.dataset(flags)
    dataset = _described(engine, flags)
    flags.update(definitions=list(dataset.definitions), axes=[])
    return dataset


def _described(engine: Engine, flags: Mapping[str, Any]) -> Dataset:
    """Probed every time: what the reference returns may rest on more than its own file."""
    if flags.get("dataset") is not None or len(flags["definitions"]) > 1:
        remedy = "Leave out --dataset. One --definition may name the operator."
        raise InputError("--reference makes a dataset of its own, with one definition", remedy=remedy)
    path = _reference(flags)
    operator = _draft(flags, next(iter(flags["definitions"]), encodable(path.stem)))
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        definition, workloads = _probed(engine, operator, scratch, flags)
        put_definition(scratch, definition, Records())
        put_workloads(scratch, definition, workloads)
        records = "".join([operator.digest, *(x.model_dump_json() for x in (definition, *workloads))])
        root = home.cache_folder() / "operators" / hashlib.sha256(records.encode()).hexdigest()[:16]
        if not _cached(scratch, root):  # a full or read-only cache costs the replay command, not the run
            root = scratch
            atexit.register(stack.pop_all().close)
    return Dataset(root, f"made from {encodable(str(path))}", str(root))


def _cached(folder: Path, place: Path) -> bool:
    """Whether `place` holds a whole copy of it now, for a replay command to find."""
    if not os.path.isdir(place):
        partial = temporary_path(place.parent)
        with suppress(OSError):  # or another run was quicker
            shutil.copytree(folder, partial).rename(place)
        shutil.rmtree(partial, ignore_errors=True)
    return os.path.isdir(place)


def add(engine: Engine, folder: AnyPath, given: Mapping[str, Any]) -> Added:
    """Nothing is written to the folder unless the reference runs at every size."""
    flags, root = checked(Add, given), Path(os.path.expanduser(folder))
    name = flags.get("name", _reference(flags).stem)
    if not re.fullmatch(r"\w[\w.-]{0,199}", name):
        raise InputError(
            f'"{name[:200]}" cannot name a definition', remedy="Give one like --name rmsnorm_h576."
        )
    if os.fspath(folder) in ("", "bundled") or os.fspath(folder).startswith("hf:"):
        raise InputError(
            "only a folder can be added to", path=folder, remedy="Name a new or an existing one."
        )
    operator, records = _draft(flags, name), read_records(root) if root.is_dir() else Records()
    with scratch_folder() as scratch:
        definition, workloads = _probed(engine, operator, scratch, flags)
        put_definition(root, definition, records)
        for argument in operator.arguments:
            if argument.stored:
                content = alone(argument.stored, argument.key)
                put_blob(root, place := blob_place(definition, argument.key, content), content)
            for workload in workloads:
                if argument.stored:
                    workload.inputs[argument.name] = place
                elif isinstance(drawn := workload.inputs[argument.name], SafetensorsInput):
                    put_blob(root, drawn, Path(scratch, drawn.path).read_bytes())
    if extension := definition.beyond_official:
        log.warning(f"flashinfer-bench will not load {name}, since it has no {extension}")
    known = {workload.uuid for workload in records.workloads.get(name, ())}
    new = put_workloads(root, definition, [workload for workload in workloads if workload.uuid not in known])
    return Added(root, definition, workloads, new)


def _reference(flags: Mapping[str, Any]) -> Path:
    if "reference" not in flags:
        raise InputError("no --reference is given", remedy="Add --reference ref.py: a file with `def run`.")
    return Path(os.path.expanduser(flags["reference"]))


def _draft(flags: Mapping[str, Any], name: str) -> Draft:
    arguments = [parse_input(text) for text in flags["inputs"]]
    return draft(_reference(flags), name, arguments, parse_axes(flags["axes"]))


def _probed(
    engine: Engine, operator: Draft, root: Path, flags: Mapping[str, Any]
) -> tuple[Definition, list[Workload]]:
    """Run the reference in the referee, to learn what it returns."""
    workloads = [operator.workload(sizes, root) for sizes in operator.sizes]
    neighbours = []
    for sizes in operator.neighbours():
        with suppress(InputError):
            neighbours.append(operator.workload(sizes, root))
    dataset = Dataset(root, str(operator.path), str(root))
    pairs = [(operator.definition, workload) for workload in (*workloads, *neighbours)]
    jobs = plan(dataset, pairs, flags={"timeout": flags.get("timeout")}, task="probe")
    seen = []
    for index, (job, outcome) in enumerate(loop.run(engine, jobs, dataset)):
        if outcome.reference.verdict == "pass":
            seen.append((pairs[index][1], outcome.reference.returned))
        elif index < len(workloads):
            lines = re.findall(r'/reference", line (\d+)', outcome.reference.log)
            where = f"at {axes_text(job.workload.axes)}, " if job.workload.axes else ""
            remedy = "Correct the reference, which must stand alone, or --input and --axis."
            if any(
                a.dtype.startswith("int") and a.shape and not (a.bounds or a.stored)
                for a in operator.arguments
            ):
                remedy += " For valid indices, write 'ids:i64[M]=randint(0,N)'."
            raise InputError(
                where + outcome.reference.findings[0].message,
                path=operator.path,
                line=int(lines[-1]) if lines else None,
                remedy=remedy,
            )
    return operator.completed(seen), workloads
