"""Pair the workloads of two revisions: by content first, then by uuid, then by size."""

import posixpath
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from harness.dataset.revisions.snapshot import DatasetSnapshot, WorkloadEntry

# "renamed" is the same content under another uuid; "changed" is other content under the same uuid;
# "replaced" is another uuid and other content at the same sizes.
MatchStatus = Literal["same", "renamed", "changed", "replaced", "added", "removed"]
Key = Callable[[DatasetSnapshot, WorkloadEntry], Hashable | None]


@dataclass
class Match:
    status: MatchStatus
    old: WorkloadEntry | None
    new: WorkloadEntry | None
    changes: list[str] = field(default_factory=list)
    moved: bool = False  # the same tensors, under other paths or keys
    unread: bool = False  # a tensor that had to be compared could not be read

    @property
    def entry(self) -> WorkloadEntry:
        entry = self.new or self.old
        assert entry is not None
        return entry

    @property
    def reads_outside(self) -> bool:
        """Whether its reference was seen to rest on more than the dataset, which no digest covers."""
        return bool(self.new and self.old and self.old.observed and self.old.observed.reads_outside)

    @property
    def same_content(self) -> bool:
        return self.status in ("same", "renamed")


def match_workloads(old: DatasetSnapshot, new: DatasetSnapshot) -> list[Match]:
    """Tensors are read, and so downloaded, only where the answer depends on them."""
    pool = _Pool(old, new)
    matches = [_equal(old, new, *pair) for pair in pool.take(_with_uuid(_files), _files)]

    for side, entries, others in ((old, pool.olds, pool.news), (new, pool.news, pool.olds)):
        keys = {key for other in others if other.tensors for key in (_uuid(side, other), _axes(side, other))}
        side.read_tensors([e for e in entries if e.tensors and keys & {_uuid(side, e), _axes(side, e)}])
    for before, after in pool.take(_with_uuid(_content), _content):
        matches.append(_equal(old, new, before, after))
        matches[-1].unread = None in after.tensors.values()

    matches += [_unequal("changed", *pair) for pair in pool.take(_uuid)]
    matches += [_unequal("replaced", *pair) for pair in pool.take(_outline, _axes)]
    matches += [Match("added", None, entry) for entry in pool.news]
    matches += [Match("removed", entry, None) for entry in pool.olds]
    order = {id(entry): index for index, entry in enumerate([*new.entries, *old.entries])}
    return sorted(matches, key=lambda match: order[id(match.entry)])


class _Pool:
    """The entries that have no partner yet."""

    def __init__(self, old: DatasetSnapshot, new: DatasetSnapshot) -> None:
        self.old, self.new = old, new
        self.olds, self.news = list(old.entries), list(new.entries)

    def take(self, *keys: Key) -> list[tuple[WorkloadEntry, WorkloadEntry]]:
        """Pair off those that agree on the first key, then on the next. None matches nothing."""
        pairs = []
        for key in keys:
            waiting: dict[Hashable, deque[WorkloadEntry]] = defaultdict(deque)
            for entry in self.olds:
                if (value := key(self.old, entry)) is not None:
                    waiting[value].append(entry)
            for entry in self.news if waiting else ():
                if partners := waiting.get(key(self.new, entry)):
                    pairs.append((partners.popleft(), entry))
            taken = {id(entry) for pair in pairs for entry in pair}
            self.olds = [entry for entry in self.olds if id(entry) not in taken]
            self.news = [entry for entry in self.news if id(entry) not in taken]
        return pairs


def _uuid(side: DatasetSnapshot, entry: WorkloadEntry) -> Hashable:
    return entry.definition, entry.uuid


def _axes(side: DatasetSnapshot, entry: WorkloadEntry) -> Hashable:
    return entry.definition, frozenset(entry.axes.items())


def _outline(side: DatasetSnapshot, entry: WorkloadEntry) -> Hashable:
    return _axes(side, entry), frozenset(entry.scalars.items()), frozenset(entry.tensors)


def _files(side: DatasetSnapshot, entry: WorkloadEntry) -> Hashable | None:
    """Content, if it is known without reading a tensor: from the hub's listing, or from LFS pointers."""
    known = set()
    for name, source in side.sources(entry).items():
        if side.dataset and (digest := side.dataset.file_digest(source.path)):
            known.add((name, digest, source.tensor_key))
    return (_outline(side, entry), frozenset(known)) if len(known) == len(entry.tensors) else None


def _content(side: DatasetSnapshot, entry: WorkloadEntry) -> Hashable:
    """A tensor that was not read stands for itself by its pointer, or failing that by its path."""
    tensors: dict[str, Hashable] = dict(entry.tensors)
    for name, source in side.sources(entry).items():
        if tensors[name] is None and side.dataset:
            file = side.dataset.file_digest(source.path) or posixpath.normpath(source.path)
            tensors[name] = (file, source.tensor_key)
    return _outline(side, entry), frozenset(tensors.items())


def _with_uuid(key: Key) -> Key:
    return lambda side, entry: None if (value := key(side, entry)) is None else (entry.uuid, value)


def _equal(old: DatasetSnapshot, new: DatasetSnapshot, before: WorkloadEntry, after: WorkloadEntry) -> Match:
    sources = old.sources(before), new.sources(after)
    moved = all(sources) and sources[0] != sources[1]
    return Match("same" if before.uuid == after.uuid else "renamed", before, after, moved=moved)


def _unequal(status: MatchStatus, before: WorkloadEntry, after: WorkloadEntry) -> Match:
    match = Match(status, before, after)
    for axis in before.axes | after.axes:
        if before.axes.get(axis) != after.axes.get(axis):
            match.changes.append(
                f"axis {axis}: {before.axes.get(axis, 'unset')} -> {after.axes.get(axis, 'unset')}"
            )
    for name in after.tensors | after.scalars | before.tensors | before.scalars:
        digests = before.tensors.get(name), after.tensors.get(name)
        if before.kind(name) != after.kind(name):
            match.changes.append(f"{name}: {before.kind(name)} -> {after.kind(name)}")
        elif name in after.scalars:
            if before.scalars[name] != after.scalars[name]:
                match.changes.append(f"{name}: {before.scalars[name]} -> {after.scalars[name]}")
        elif None in digests:
            match.unread = True
            where = "either revision" if digests == (None, None) else "NEW" if digests[0] else "OLD"
            match.changes.append(f"{name}: cannot be read in {where}")
        elif digests[0] != digests[1]:
            match.changes.append(f"{name}: other tensor contents")
    return match
