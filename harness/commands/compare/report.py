"""A comparison as a table, and as records for JSON and CSV."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from harness.commands.compare.comparison import Comparison, WorkloadPair
from harness.files.text import axes_text, counted, duration, ratio_text
from harness.render.report import TableReport
from harness.render.table import Table, csv_text
from harness.results.scoring import scores_zero
from harness.results.store.records import StoredResult
from harness.schema.problem import Problem

_STYLES = {"a": "red", "b": "green", "tie": "", None: "dim"}


def report(problems: Sequence[Problem], found: Sequence[Comparison]) -> TableReport:
    status = min({comparison.exit_status for comparison in found} - {0}, default=0)
    return TableReport(
        lambda: map(_table, found), lambda: as_csv(found), lambda: as_json(found), status, problems
    )


def _table(comparison: Comparison) -> Table:
    board, a, b = comparison.board, comparison.a, comparison.b
    caption = [str(board.testbed), f"A: {a.label}   B: {b.label}   Speedup: A's time over B's."]
    columns = ["workload", "axes", "A", "B", "speedup", "faster"]
    table = Table(columns, {"A", "B", "speedup"}, board.definition.name, caption)
    for pair in comparison.pairs:
        cells = [pair.workload.uuid[:8], axes_text(pair.workload.axes), _time(pair.a), _time(pair.b)]
        faster = pair.faster.upper() if pair.faster in ("a", "b") else pair.faster or "-"
        table.add([*cells, ratio_text(pair.speedup), faster], _STYLES[pair.faster])
    wins = Counter(pair.faster for pair in comparison.pairs)
    table.notes.append(
        f"B is faster on {wins['b']}, slower on {wins['a']} and tied on {wins['tie']} of the dataset's "
        f"{len(board.workloads)} workloads. Geometric mean speedup: {ratio_text(comparison.geomean)}."
    )
    table.notes += [
        f"{side} fails {counted(len(row.failures), 'workload')}, so it scores 0."
        for side, row in (("A", a), ("B", b))
        if row.failures
    ]
    table.notes += [f"{row.label}: {note}" for row in (a, b) for note in row.notes]
    return table


def as_json(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    records = [
        {
            "definition": comparison.board.definition.name,
            **comparison.board.testbed._asdict(),
            "a": comparison.a.identity,
            "b": comparison.b.identity,
            "geomean": comparison.geomean,
            "workloads": [_pair_record(pair) for pair in comparison.pairs],
        }
        for comparison in comparisons
    ]
    return {"format": 1, "comparisons": records}


def as_csv(comparisons: Sequence[Comparison]) -> str:
    records = [
        {"definition": c.board.definition.name, **c.board.testbed._asdict(), "a": c.a.label, "b": c.b.label}
        | _pair_record(pair)
        | {"axes": axes_text(pair.workload.axes)}
        for c in comparisons
        for pair in c.pairs
    ]
    return csv_text(list(records[0]), records)


def _pair_record(pair: WorkloadPair) -> dict[str, Any]:
    record: dict[str, Any] = {"workload": pair.workload.uuid, "axes": pair.workload.axes}
    for side, cell in (("a", pair.a), ("b", pair.b)):
        record |= {
            f"{side}_{name}": getattr(cell, name, None) for name in ("verdict", "official", "latency_ms")
        }
    return record | {"speedup": pair.speedup, "faster": pair.faster}


def _time(cell: StoredResult | None) -> str:
    if cell is None:
        return "no result"
    return (
        "fail" if scores_zero(cell) else duration(cell.latency_ms) if cell.verdict == "pass" else cell.verdict
    )
