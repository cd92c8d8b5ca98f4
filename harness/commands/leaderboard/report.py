"""A leaderboard in words and tables, and as records for JSON and CSV."""

from collections.abc import Iterator
from typing import Any

from harness.commands.leaderboard.run import Ranking
from harness.files.text import counted, duration, ratio_text
from harness.render.report import TableReport
from harness.render.table import Table, csv_text
from harness.results.leaderboard.standings import (
    Board,
    Denominator,
    Leaderboard,
    Row,
    Testbed,
    TrackBoard,
    TrackRow,
)

_SCORE_FIELDS = ("rank", "tie", "status", "score", "noise", "geomean", "provisional_score", "mean_latency_ms")
_ROW_FIELDS = (*_SCORE_FIELDS, "covered", "passed", "verdict", "official", "notes", "tflop_s")
_CSV_COLUMNS = ("kind", "definition", *Testbed._fields, "denominator", "solution", "digest", "author")
_NO_BASELINE = " With no baseline measured, this is not the contest's score."
_STYLES = {"complete": "", "failed": "red", "partial": "yellow", "custom": "yellow", "stale": "dim"}


def report(ranking: Ranking, top: int) -> TableReport:
    leaderboard = ranking.leaderboard
    return TableReport(
        lambda: _tables(leaderboard, top),
        lambda: as_csv(leaderboard),
        lambda: as_json(leaderboard),
        ranking.exit_status,
        ranking.history.problems,
    )


def denominator_text(denominator: Denominator) -> str:
    caveat = "" if denominator.name else _NO_BASELINE
    return f"Score: mean speedup over {denominator}.{caveat}"


def track_text(board: TrackBoard) -> str:
    used = [denominator for denominator in board.denominators.values() if denominator]
    against = " and ".join(dict.fromkeys(denominator.name or str(denominator) for denominator in used))
    caveat = "" if all(denominator.name for denominator in used) else _NO_BASELINE
    return f"Score: mean of an entrant's best scores against {against}; 0 for a kernel not entered.{caveat}"


def rank_text(row: Row | TrackRow) -> str:
    return "-" if row.rank is None else f"{row.rank}{'=' * row.tie}"


def score_text(row: Row) -> str:
    """Brackets mark a mean that covers too little to be a score."""
    return f"({ratio_text(row.provisional_score)})" if row.provisional_score else ratio_text(row.score)


def verdict_text(row: Row) -> str:
    return row.verdict or ("not checked" if row.cells else "-")


def kernel_text(row: Row | None) -> str:
    if row is None:
        return "not entered"
    return ratio_text(row.score) if row.status == "complete" else row.status


def _tables(leaderboard: Leaderboard, top: int) -> Iterator[Table]:
    revision = f" at {leaderboard.revision[:12]}" if leaderboard.revision else ""
    head = Table(
        title=f"Leaderboard of the dataset {leaderboard.dataset}{revision}", notes=[*leaderboard.notes]
    )
    if not leaderboard.boards:
        head.notes.insert(0, "No results yet. Run `harness evaluate`, or `harness traces import`.")
    yield head
    yield from (_board_table(board, top) for board in leaderboard.boards)
    yield from (_track_table(track, top) for track in leaderboard.tracks)
    if leaderboard.unmeasured:
        table = Table(["solution", "author", "definition"], (), "Unmeasured", ["--evaluate measures these."])
        for solution in leaderboard.unmeasured[:top]:
            table.add([solution.name, solution.author, solution.definition], "dim")
        table.notes = more_text(len(leaderboard.unmeasured), top)
        yield table


def more_text(count: int, top: int) -> list[str]:
    return [f"And {counted(count - top, 'more row')}: raise --top to see them."] if count > top else []


def as_json(leaderboard: Leaderboard) -> dict[str, Any]:
    return {
        "format": 1,
        "dataset": {"label": leaderboard.dataset, "revision": leaderboard.revision},
        "boards": [
            {
                "definition": board.definition.name,
                **board.testbed._asdict(),
                "workloads": len(board.workloads),
                "denominator": _denominator_record(board.denominator),
                "rows": [_row_record(row) for row in board.rows],
                "notes": board.notes,
            }
            for board in leaderboard.boards
        ],
        "tracks": [
            {
                "track": track.track,
                **track.testbed._asdict(),
                "denominators": {
                    name: _denominator_record(used) for name, used in track.denominators.items()
                },
                "rows": [_track_record(row) for row in track.rows],
            }
            for track in leaderboard.tracks
        ],
        "unmeasured": [
            {"solution": u.name, "definition": u.definition, "author": u.author, "digest": u.digest}
            for u in leaderboard.unmeasured
        ],
        "notes": leaderboard.notes,
    }


def as_csv(leaderboard: Leaderboard) -> str:
    columns = [*_CSV_COLUMNS, "workloads", *_ROW_FIELDS]
    records: list[dict[str, Any]] = []
    for board in leaderboard.boards:
        shared = {"kind": "definition", "definition": board.definition.name, **board.testbed._asdict()}
        shared |= {"denominator": str(board.denominator), "workloads": len(board.workloads)}
        records += [shared | _row_record(row) for row in board.rows]
    for track in leaderboard.tracks:
        shared = {"kind": "track", "definition": track.track, **track.testbed._asdict()}
        shared["denominator"] = [str(used) for used in track.denominators.values() if used]
        for row in track.rows:
            names = [kernel.label for kernel in row.kernels.values()]
            records.append(shared | _track_record(row) | {"author": row.entrant, "solution": names})
    for u in leaderboard.unmeasured:
        records.append({"kind": "definition", "solution": u.name, "status": "unmeasured", **u._asdict()})
    return csv_text(columns, records)


def _board_table(board: Board, top: int) -> Table:
    rated = any(row.tflop_s for row in board.rows[:top])
    numbers = ["score", "±", "geomean", "mean time", *["TFLOP/s"] * rated, "passed"]
    columns = ["#", "solution", "author", *numbers, "verdict", "official", "status"]
    caption = [str(board.testbed), denominator_text(board.denominator)]
    optional = ("author", "±", "mean time")
    table = Table(columns, ["#", *numbers], board.definition.name, caption, optional, list(board.notes))
    for row in board.rows[:top]:
        noise = "-" if row.noise is None or not row.score else f"{row.noise / row.score:.0%}"
        cells = [
            rank_text(row),
            row.label,
            row.author or "-",
            score_text(row),
            noise,
            ratio_text(row.geomean),
        ]
        cells += [duration(row.mean_latency_ms), *[ratio_text(row.tflop_s)] * rated]
        cells += [f"{row.passed}/{len(board.workloads)}"]
        table.add([*cells, verdict_text(row), row.official or "-", row.status], _STYLES[row.status])
        table.notes += [f"{row.label}: {note}" for note in row.notes]
    table.notes += more_text(len(board.rows), top)
    return table


def _track_table(board: TrackBoard, top: int) -> Table:
    columns = ["#", "entrant", "score", *board.denominators]
    caption = [str(board.testbed), track_text(board)]
    table = Table(columns, set(columns) - {"entrant"}, f"Track {board.track}", caption)
    for row in board.rows[:top]:
        kernels = [kernel_text(row.kernels.get(name)) for name in board.denominators]
        table.add([rank_text(row), row.entrant, ratio_text(row.score), *kernels], "" if row.rank else "dim")
    table.notes = more_text(len(board.rows), top)
    return table


def _row_record(row: Row) -> dict[str, Any]:
    return row.identity | {name: getattr(row, name) for name in ("author", *_ROW_FIELDS)}


def _track_record(row: TrackRow) -> dict[str, Any]:
    kernels = {name: k.identity | {"status": k.status, "score": k.score} for name, k in row.kernels.items()}
    figures = {name: getattr(row, name) for name in ("entrant", "rank", "tie", "score", "noise")}
    return figures | {"kernels": kernels}


def _denominator_record(denominator: Denominator | None) -> dict[str, Any] | None:
    return {"kind": denominator.kind, "solution": denominator.name} if denominator else None
