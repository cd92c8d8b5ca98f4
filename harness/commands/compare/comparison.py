"""Two solutions, or two versions of one, workload by workload."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Literal

from harness.commands.compare import Compare
from harness.dataset.load import Dataset
from harness.results.counting import noise, tied
from harness.results.leaderboard.history import open_history
from harness.results.leaderboard.ranking import rank
from harness.results.leaderboard.standings import Board, Row
from harness.results.store.records import StoredResult
from harness.schema.errors import InputError, NoSuchPath, suggest
from harness.schema.problem import Problem
from harness.schema.workload import Workload
from harness.solutions.resolve import resolve_entries


@dataclass
class WorkloadPair:
    workload: Workload
    a: StoredResult | None
    b: StoredResult | None
    speedup: float | None = None  # of b over a; None unless both passed and were timed
    faster: Literal["a", "b", "tie"] | None = None


@dataclass(frozen=True)
class Comparison:
    board: Board
    a: Row
    b: Row
    pairs: list[WorkloadPair]

    @property
    def geomean(self) -> float | None:
        speedups = [pair.speedup for pair in self.pairs if pair.speedup]
        return geometric_mean(speedups) if speedups else None

    @property
    def exit_status(self) -> int:
        """That of evaluating `b`, the newer one."""
        b = self.b
        if b.edge_failures or set(b.failures) - b.outdated.keys():
            return 1
        return 3 if b.outdated or any(cell.verdict != "pass" for cell in b.cells.values()) else 0


def compare(dataset: Dataset, options: Compare) -> tuple[list[Problem], list[Comparison]]:
    """What could not be read, and one for each board on which both have current results."""
    first, second = (f"{options.a}~1", options.a) if options.b is None else (options.a, options.b)
    definitions = [dataset.definition(name).name for name in options.definitions]
    with open_history(dataset) as history:
        boards = rank(history.snapshot, dataset, definitions=definitions).boards
    rows_a, rows_b = (_select(text, boards, dataset, definitions) for text in (first, second))
    comparisons = [
        Comparison(board, a, b, _pairs(board, a, b))
        for board, a, b in zip(boards, rows_a, rows_b, strict=True)
        if a and b and a.cells.keys() & b.cells.keys()
    ]
    if not comparisons:
        cause = f"{first} and {second} have no current results in common on {dataset.label}"
        raise InputError(cause, remedy="Evaluate both on the same workloads, hardware and timer.")
    return history.problems, comparisons


def _select(text: str, boards: list[Board], dataset: Dataset, definitions: Sequence[str]) -> list[Row | None]:
    """Each board's row for NAME, NAME@DIGEST, NAME~N, SOLUTION or SOLUTION~N."""
    names = {row.name for board in boards for row in board.rows}
    literal = text in names or os.path.exists(text)
    parts = None if literal else re.fullmatch(r"(.+)(?:@([0-9a-f]{4,})|~(\d{1,9}))", text, re.DOTALL)
    name, prefix, age = (parts[1], parts[2] or "", int(parts[3] or 0)) if parts else (text, "", 0)
    if name in names:
        meant = {name}
        matches = [
            [r for r in board.rows if r.name == name and r.digest.startswith(prefix)] for board in boards
        ]
    else:
        try:
            solutions = [
                e.solution for e in resolve_entries([text if prefix else name], dataset, definitions)
            ]
        except NoSuchPath as error:
            if Path(error.path or "") != Path(os.path.expanduser(text if prefix else name)):
                raise
            remedy = suggest(name, names, "`harness leaderboard` lists the solutions that have results.")
            raise InputError(f'no stored solution or file is named "{name}"', remedy=remedy) from None
        meant, digests = {s.name for s in solutions}, {s.digest for s in solutions}
        matches = [_lineage(board.rows, digests) for board in boards]
    chosen = [_version(rows, age) for rows in matches]
    if not any(chosen):
        versions = dict.fromkeys(row.label for board in boards for row in board.rows if row.name in meant)
        remedy = (
            f"These have results: {', '.join(list(versions)[:10])}." if versions else "Evaluate it first."
        )
        raise InputError(f"{text} has no stored results on {dataset.label}", remedy=remedy)
    return chosen


def _lineage(rows: list[Row], digests: set[str]) -> list[Row]:
    """The rows with this source, and the versions of their names that were evaluated before them."""
    newest = {row.name: row.newest for row in sorted(rows, key=lambda r: r.newest) if row.digest in digests}
    return [row for row in rows if row.name in newest and row.newest <= newest[row.name]]


def _version(rows: list[Row], age: int) -> Row | None:
    """The version evaluated `age` before the last, under the contest's settings if it ever was."""
    digests = list(dict.fromkeys(row.digest for row in sorted(rows, key=lambda row: -row.newest)))
    if age >= len(digests):
        return None
    return min(
        (row for row in rows if row.digest == digests[age]), key=lambda row: (bool(row.custom), -row.newest)
    )


def _pairs(board: Board, first: Row, second: Row) -> list[WorkloadPair]:
    pairs = []
    for position in sorted(first.cells.keys() | second.cells.keys()):
        a, b = first.cells.get(position), second.cells.get(position)
        a_ms, b_ms = first.times.get(position), second.times.get(position)
        pairs.append(pair := WorkloadPair(board.workloads[position], a, b))
        if a and b and a_ms and b_ms:
            tie = tied(a_ms, a_ms * noise(a), b_ms, b_ms * noise(b))
            pair.speedup, pair.faster = a_ms / b_ms, "tie" if tie else "b" if b_ms < a_ms else "a"
    return pairs
