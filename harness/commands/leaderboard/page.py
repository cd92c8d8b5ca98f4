"""The leaderboard as one HTML page that loads nothing."""

import base64
import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from harness import __version__
from harness.commands.leaderboard import charts
from harness.commands.leaderboard import report as words
from harness.commands.leaderboard.run import Ranking
from harness.dataset.load import Dataset
from harness.files.reading import AnyPath
from harness.files.redaction import public_message, without_environment, without_local_paths
from harness.files.text import axes_text, counted, duration, printable
from harness.files.writing import write_file
from harness.results.leaderboard.history import History
from harness.results.leaderboard.standings import Board, Leaderboard, Row, Testbed
from harness.results.store.records import Context
from harness.schema.errors import InputError
from harness.schema.result import Finding, Result
from harness.schema.solution import Solution
from harness.solutions.entry import declared_licence
from harness.solutions.ignored import ignored_sources
from harness.solutions.resolve import resolve_entries

_FAILURES_SHOWN = 5  # for each row
_RUNS_SHOWN = 4
_LOG_CHARACTERS = 4000


@dataclass
class FailedWorkload:
    row: Row
    result: Result
    chart: charts.Chart | None


@dataclass
class Provenance:
    """One version of a solution, wherever it is ranked."""

    anchor: str
    row: Row
    definition: str
    solution: Solution | None
    licence: str | None = None
    runs: list[tuple[Testbed, Context, str]] = field(default_factory=list)  # with the time of the last result


def write_page(path: AnyPath, ranking: Ranking, top: int, *, sources: bool) -> None:
    write_file(
        Path(path), render_page(ranking.leaderboard, ranking.history, ranking.dataset, top, sources=sources)
    )
    logging.getLogger("harness").info(f"Wrote {path}")


def render_page(
    leaderboard: Leaderboard, history: History, dataset: Dataset, top: int, *, sources: bool = False
) -> str:
    """Without `sources` it holds no line of a solution, and no log or message that could quote one."""

    def message(finding: Finding) -> str:
        return (
            without_environment(finding.message) if sources else public_message(finding.code, finding.message)
        )

    def log(result: Result) -> str:
        text = without_local_paths(without_environment(result.log)) if sources else ""
        return text if len(text) <= _LOG_CHARACTERS else f"…{text[-_LOG_CHARACTERS:]}"

    profiles = _profiles(leaderboard, history, dataset, top)
    style, script = _asset("leaderboard.css"), _asset("leaderboard.js")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_plain,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("leaderboard.html").render(
        leaderboard=leaderboard,
        top=top,
        profiles=profiles,
        words=words,
        duration=duration,
        counted=counted,
        axes_text=axes_text,
        latency_chart=charts.latency_chart,
        failures=lambda board: _failures(board, history, top),
        message=message,
        log=log,
        with_sources=sources,
        sources=lambda profile: _sources(profile, dataset) if sources else {},
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
        now=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text(encoding="utf-8")


def _plain(value: Any) -> Any:
    return printable(without_local_paths(value)) if type(value) is str else value


def _sources(profile: Provenance, dataset: Dataset) -> dict[str, Markup]:
    """Word for word, but for the files that git ignores where the solution lies."""
    ignored: set[str] = set()
    for place in {context.source for _, context, _ in profile.runs if context.source}:
        with suppress(InputError):  # it may have moved since
            for entry in resolve_entries([place], dataset, [profile.definition]):
                ignored |= ignored_sources(entry)
    contents = profile.solution.contents if profile.solution else {}
    return {path: escape(printable(text)) for path, text in contents.items() if path not in ignored}


def _failures(board: Board, history: History, top: int) -> list[FailedWorkload]:
    failures = []
    for row in board.rows[:top]:
        for position in row.failures[:_FAILURES_SHOWN]:
            if (result := history.result(row.cells[position].id)) is None:
                continue
            failures.append(
                FailedWorkload(
                    row, result, charts.error_chart(result.token_errors, result.settings.error_limit)
                )
            )
    return failures


def _profiles(
    leaderboard: Leaderboard, history: History, dataset: Dataset, top: int
) -> dict[tuple[str, str], Provenance]:
    profiles: dict[tuple[str, str], Provenance] = {}
    for board in leaderboard.boards:
        name = board.definition.name
        for row in board.rows[:top]:
            if (name, row.label) not in profiles:
                solution = history.solution(row.solution_id) or dataset.solutions.get(row.name)
                licence = declared_licence(solution) if solution else None
                profiles[name, row.label] = Provenance(
                    f"solution-{len(profiles)}", row, name, solution, licence
                )
            profile = profiles[name, row.label]
            cells = sorted((*row.cells.values(), *row.stale), key=lambda cell: cell.timestamp)
            times = {cell.context: cell.timestamp for cell in cells}
            for number in sorted(times, key=times.__getitem__, reverse=True)[:_RUNS_SHOWN]:
                context = history.snapshot.contexts[number]
                profile.runs.append((board.testbed, context, times[number]))
                profile.licence = profile.licence or context.licence
    return profiles
