"""What differs between two revisions of a dataset, and which of it can alter a verdict."""

import ast
import difflib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from harness.dataset.revisions.matching import Match, match_workloads
from harness.dataset.revisions.snapshot import DatasetSnapshot, WorkloadEntry
from harness.dataset.sizes import size_ranges, span
from harness.files.text import listed
from harness.schema import python_source
from harness.schema.definition import Axis, Definition, TensorSpec, type_of
from harness.schema.problem import Problem

DiffStatus = Literal["added", "removed", "changed", "cosmetic", "unchanged"]


@dataclass(frozen=True)
class Change:
    kind: str
    message: str
    cosmetic: bool = False
    lines: tuple[str, ...] = ()  # of code, each starting with "-" or "+"


@dataclass
class DefinitionDiff:
    name: str
    old: Definition | None
    new: Definition | None
    matches: list[Match]
    changes: list[Change] = field(default_factory=list)

    @property
    def op_type(self) -> str:
        definition = self.new or self.old
        assert definition is not None
        return definition.op_type

    @property
    def status(self) -> DiffStatus:
        if self.old is None or self.new is None:
            return "added" if self.old is None else "removed"
        if not all(change.cosmetic for change in self.changes):
            return "changed"
        return "cosmetic" if self.changes else "unchanged"

    @property
    def old_entries(self) -> list[WorkloadEntry]:
        return [match.old for match in self.matches if match.old]

    @property
    def new_entries(self) -> list[WorkloadEntry]:
        return [match.new for match in self.matches if match.new]

    @property
    def affected(self) -> list[Match]:
        """The workloads on which a verdict may have changed."""
        redefined = not (self.old and self.new and self.old.digest == self.new.digest)
        return [match for match in self.matches if redefined or not match.same_content]


@dataclass
class Diff:
    old: DatasetSnapshot
    new: DatasetSnapshot
    definitions: list[DefinitionDiff]
    solutions: dict[str, str]  # of the dataset's own: name -> "added", "removed" or "changed"

    @property
    def can_alter_verdicts(self) -> bool:
        return any(part.status not in ("cosmetic", "unchanged") for part in self.definitions)

    @property
    def problems(self) -> list[Problem]:
        return [problem for side in (self.old, self.new) if side.dataset for problem in side.dataset.problems]

    @property
    def unread(self) -> int:
        """Workloads whose tensors had to be compared and could not be."""
        return sum(match.unread for part in self.definitions for match in part.matches)


def diff(old: DatasetSnapshot, new: DatasetSnapshot) -> Diff:
    matches = defaultdict(list)
    for match in match_workloads(old, new):
        matches[match.entry.definition].append(match)
    parts = []
    for name in new.definitions | old.definitions:
        part = DefinitionDiff(name, old.definitions.get(name), new.definitions.get(name), matches[name])
        if part.old and part.new:
            part.changes = [*_definition_changes(part.old, part.new), *_workload_changes(part, part.new)]
            part.changes.sort(key=lambda change: change.cosmetic)
        parts.append(part)
    solutions = {
        name: "added" if name not in old.solutions else "changed" if name in new.solutions else "removed"
        for name in new.solutions | old.solutions
        if old.solutions.get(name) != new.solutions.get(name)
    }
    return Diff(old, new, parts, solutions)


def _definition_changes(old: Definition, new: Definition) -> Iterator[Change]:
    if old.op_type != new.op_type:
        yield Change("op-type", f"op_type: {old.op_type} -> {new.op_type}")
    for name in new.axes | old.axes:
        before, after = _axis(old.axes.get(name)), _axis(new.axes.get(name))
        if before != after:
            yield Change("axes", f"axis {name}: {before} -> {after}")
    yield from _signature_changes("input", old.inputs, new.inputs)
    yield from _signature_changes("output", old.outputs, new.outputs)
    if python_source.code_digest(old.reference) != python_source.code_digest(new.reference):
        yield Change(
            "reference", "the reference's code changed", lines=_code_lines(old.reference, new.reference)
        )
    elif old.reference != new.reference:
        yield Change("comments", "the reference's comments or layout", cosmetic=True)
    if _notes(old, new) != _notes(new, old):
        yield Change("descriptions", "descriptions", cosmetic=True)
    if set(old.tags) != set(new.tags):
        yield Change("tags", "tags", cosmetic=True)
    if set(old.constraints) != set(new.constraints):
        yield Change("constraints", "constraints, which only warn", cosmetic=True)


def _axis(axis: Axis | None) -> str:
    return "absent" if axis is None else axis.expression or ("var" if axis.value is None else str(axis.value))


def _signature_changes(role: str, old: dict[str, TensorSpec], new: dict[str, TensorSpec]) -> Iterator[Change]:
    for name in new | old:
        before, after = (type_of(specs[name]) if name in specs else "absent" for specs in (old, new))
        if before != after:
            yield Change("signature", f"{role} {name}: {before} -> {after}")
    if [name for name in old if name in new] != [name for name in new if name in old]:
        yield Change("signature", f"{role}s reordered: ({', '.join(old)}) -> ({', '.join(new)})")


def _notes(definition: Definition, other: Definition) -> object:
    """The descriptive fields of the parts that both have."""
    specs, others = definition.inputs | definition.outputs, other.inputs | other.outputs
    return (
        definition.description,
        {name: axis.description for name, axis in definition.axes.items() if name in other.axes},
        {name: (spec.description, spec.optional) for name, spec in specs.items() if name in others},
    )


def _code_lines(old: str, new: str) -> tuple[str, ...]:
    lines = list(difflib.unified_diff(_bare_lines(old), _bare_lines(new), n=0, lineterm=""))[2:]
    return tuple(f"{line[0]} {line[1:].strip()}" for line in lines if line[0] in "+-")


def _bare_lines(source: str) -> list[str]:
    """In one layout and without comments, so that only the lines that matter differ."""
    try:
        return ast.unparse(python_source.without_docstrings(source)).splitlines()
    except (RecursionError, ValueError):
        return source.splitlines()


def _workload_changes(part: DefinitionDiff, definition: Definition) -> Iterator[Change]:
    by_status = defaultdict(list)
    for match in part.matches:
        by_status[match.status].append(match)
    olds, news = part.old_entries, part.new_entries
    tally = [f"{len(by_status[s])} {s}" for s in ("changed", "replaced", "added", "removed") if by_status[s]]
    if tally:
        count = f"from {len(olds)} to {len(news)}" if len(olds) != len(news) else f"still {len(news)}"
        yield Change("workloads", f"{count} workloads: {', '.join(tally)}")
    if tally and olds and news:
        yield from _kind_changes(definition, olds, news)
        before, after = size_ranges(entry.axes for entry in olds), size_ranges(entry.axes for entry in news)
        sizes = [
            f"{n} {span(before[n])} -> {span(after[n])}" for n in after if before.get(n, after[n]) != after[n]
        ]
        if sizes:
            yield Change("sizes", f"sizes: {', '.join(sizes)}")
    yield from _value_changes(by_status["changed"] + by_status["replaced"])
    if renamed := by_status["renamed"]:
        yield Change(
            "uuids", f"new uuids for {len(renamed)} of the workloads, with the same content", cosmetic=True
        )
    if moved := sum(match.moved for match in part.matches):
        yield Change(
            "paths", f"new tensor paths for {moved} of the workloads, with the same content", cosmetic=True
        )


def _kind_changes(
    definition: Definition, olds: list[WorkloadEntry], news: list[WorkloadEntry]
) -> Iterator[Change]:
    names = defaultdict(list)
    for name in definition.inputs:
        before, after = (" or ".join(sorted({entry.kind(name) for entry in side})) for side in (olds, news))
        if before != after:
            names[before, after].append(name)
    for (before, after), inputs in names.items():
        yield Change(
            "input-kinds", f"{listed(inputs)} became {after} ({'were' if inputs[1:] else 'was'} {before})"
        )


def _value_changes(matches: list[Match]) -> Iterator[Change]:
    tensors: dict[str, set[int]] = defaultdict(set)
    scalars: dict[str, set[int]] = defaultdict(set)
    for index, match in enumerate(matches):
        assert match.old and match.new
        for name, digest in match.new.tensors.items():
            if digest and match.old.tensors.get(name) not in (None, digest):
                tensors[name].add(index)
        for name, value in match.new.scalars.items():
            if match.old.scalars.get(name, value) != value:
                scalars[name].add(index)
    for kind, words, found in (("tensors", "tensor contents", tensors), ("scalars", "values", scalars)):
        if found:
            count = len(set().union(*found.values()))
            yield Change(kind, f"other {words} for {listed(found)} in {count} of the workloads")
