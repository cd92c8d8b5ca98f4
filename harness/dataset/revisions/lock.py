"""A lock file: a revision's fingerprints and behaviour, to commit in place of the dataset."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Final, Literal, Self

from pydantic import Field, model_validator

from harness.dataset.load import Dataset, open_dataset
from harness.dataset.revisions.snapshot import DatasetSnapshot, WorkloadEntry
from harness.files.reading import read_model, read_text
from harness.files.redaction import without_local_paths
from harness.schema.definition import Definition
from harness.schema.errors import BadValue, InputError, suggest
from harness.schema.fields import Model

FORMAT: Final = "kernel-harness-lock"
VERSION = 1
STD_RUNS = 8  # per output; the sketch still notices a change in any one token

log = logging.getLogger("harness")


class Lock(Model):
    format: Literal["kernel-harness-lock"]
    version: int
    dataset: str
    revision: str | None = None
    only: list[str] = Field(default_factory=list)  # the definitions it covers; empty for a whole dataset
    seed: int = 0
    solutions: dict[str, tuple[str, str]] = Field(default_factory=dict)
    definitions: list[Definition]
    workloads: list[WorkloadEntry]
    order_is_lost: bool = Field(default=False, exclude=True)  # its keys are sorted, and it has no "order"

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "format" not in data:
            raise BadValue(
                "not a lock file", "Name a dataset's folder, or a file from `harness dataset lock`."
            )
        if data.get("version", VERSION) not in (VERSION, str(VERSION)):
            raise BadValue(
                f"this release reads lock files of version {VERSION} only", "Upgrade kernel-harness."
            )
        is_sorted = list(data) == sorted(data)
        for definition in data["definitions"] if isinstance(data.get("definitions"), list) else ():
            if isinstance(definition, dict) and definition.get("sol_execbench"):  # as 0.1.0 wrote it
                definition["source_format"] = "sol_execbench"
            if isinstance(definition, dict) and isinstance(definition.get("order"), list):
                definition |= _in_order(definition, definition["order"])
            elif is_sorted:
                data["order_is_lost"] = True
        return data

    @model_validator(mode="after")
    def _workloads_have_definitions(self) -> Self:
        names = {definition.name for definition in self.definitions}
        for entry in self.workloads:
            if entry.definition not in names:
                raise BadValue(
                    f'no definition "{entry.definition}"', "Write it again with `harness dataset lock`."
                )
        return self


def require_lock_target(path: Path) -> None:
    """Other tools' files end in .lock too, and must not be lost."""
    if path.is_file() and path.stat().st_size and FORMAT not in read_text(path):
        raise InputError("exists and is not one of our lock files", path=path, remedy="Choose another --out.")


def whole_snapshot(dataset: Dataset, names: list[str]) -> DatasetSnapshot:
    """With every tensor read. Raises otherwise, since a lock with gaps would hide later changes in them."""
    if dataset.problems:
        raise dataset.problems[0].as_error()
    snapshot = DatasetSnapshot.of(dataset, names)
    snapshot.read_tensors(snapshot.entries)
    for entry in snapshot.entries:
        dataset.blobs(*snapshot.pair(entry))
    return snapshot


def lock_text(snapshot: DatasetSnapshot, only: list[str], seed: int) -> str:
    """One record a line, so that a change to it reads well in a pull request."""
    head = Lock(
        format=FORMAT,
        version=VERSION,
        dataset=without_local_paths(snapshot.label),
        revision=snapshot.revision,
        only=only,
        seed=seed,
        solutions=snapshot.solutions,
        definitions=[],
        workloads=[],
    ).model_dump_json(exclude={"definitions", "workloads"})
    definitions = ",\n".join(map(_definition_line, snapshot.definitions.values()))
    workloads = ",\n".join(
        _condensed(entry).model_dump_json(exclude_defaults=True) for entry in snapshot.entries
    )
    return f'{head[:-1]},\n"definitions":[\n{definitions}\n],\n"workloads":[\n{workloads}\n]}}\n'


def open_revisions(
    old: str, new: str, definitions: Sequence[str] = ()
) -> tuple[DatasetSnapshot, DatasetSnapshot, int | None]:
    """Both sides of a comparison, cut to the same definitions, and the seed of a lock file among them."""
    sides = [read_model(spec, Lock) if os.path.isfile(spec) else open_dataset(spec) for spec in (old, new)]
    locks = [side for side in sides if isinstance(side, Lock)]
    names = {d.name for lock in locks for d in lock.definitions}
    names |= {name for side in sides if not isinstance(side, Lock) for name in side.definitions}
    for lock in locks:
        names &= set(lock.only or names)
    for name in definitions:
        if name not in names:
            remedy = suggest(name, names, "`harness dataset list` shows what there is.")
            raise InputError(f'no definition "{name}" to compare', remedy=remedy)
    names = set(definitions or names)
    for spec, side, other in zip((old, new), sides, reversed(sides), strict=True):
        if isinstance(side, Lock) and side.order_is_lost:
            log.warning(f"{spec} has sorted keys, so the order of arguments is not compared. Lock it again.")
            _borrow_order(side, other.definitions if isinstance(other, Lock) else other.definitions.values())
    before, after = (
        _snapshot(spec, side, names) if isinstance(side, Lock) else DatasetSnapshot.of(side, names)
        for spec, side in zip((old, new), sides, strict=True)
    )
    return before, after, locks[0].seed if locks else None


def _definition_line(definition: Definition) -> str:
    """The order of keys is the order of arguments, and formatters sort keys, so a list repeats it."""
    order = json.dumps([*definition.inputs, *definition.outputs], separators=(",", ":"), ensure_ascii=False)
    return f'{definition.model_dump_json(exclude_defaults=True)[:-1]},"order":{order}}}'


def _in_order(fields: dict[str, Any], order: list[str]) -> dict[str, Any]:
    def place(item: tuple[str, Any]) -> int:
        return order.index(item[0]) if item[0] in order else len(order)

    roles = [role for role in ("inputs", "outputs") if isinstance(fields.get(role), dict)]
    return {role: dict(sorted(fields[role].items(), key=place)) for role in roles}


def _borrow_order(lock: Lock, others: Iterable[Definition]) -> None:
    orders = {other.name: [*other.inputs, *other.outputs] for other in others}
    lock.definitions[:] = (
        d.model_copy(update=_in_order(dict(d), orders.get(d.name, []))) for d in list(lock.definitions)
    )


def _snapshot(path: str, lock: Lock, names: set[str]) -> DatasetSnapshot:
    return DatasetSnapshot(
        label=f"{path} ({lock.dataset})",
        revision=lock.revision,
        definitions={
            definition.name: definition for definition in lock.definitions if definition.name in names
        },
        entries=[entry for entry in lock.workloads if entry.definition in names],
        solutions={name: known for name, known in lock.solutions.items() if known[0] in names},
    )


def _condensed(entry: WorkloadEntry) -> WorkloadEntry:
    if entry.observed is None:
        return entry
    outputs = {name: profile.condensed(STD_RUNS) for name, profile in entry.observed.outputs.items()}
    update = {"outputs": outputs, "warnings": dict.fromkeys(entry.observed.warnings, "")}
    return entry.model_copy(update={"observed": entry.observed.model_copy(update=update)})
