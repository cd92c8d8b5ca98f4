"""The geometry of the page's charts. The template draws it as SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from harness.files.text import duration
from harness.results.leaderboard.standings import Board

COLOURS = 6  # the style sheet has this many
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 18, 12, 42
_LABEL_WIDTH = 48

Point = tuple[float, float, str]  # x, y and a tooltip


@dataclass(frozen=True)
class Series:
    label: str
    style: str  # a CSS class
    points: list[Point]
    line: str = ""  # SVG points


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    width: int
    height: int
    box: tuple[int, int, int, int]  # left, top, right, bottom
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


@dataclass(frozen=True)
class _Scale:
    place: Callable[[float], float]
    ticks: list[float]


def latency_chart(board: Board) -> Chart | None:
    """The leading rows, the denominator and the floor, against the axis that varies most."""
    workloads = board.workloads
    axes = board.definition.var_axes
    axis = max(axes, key=lambda name: len({w.axes.get(name) for w in workloads}), default=None)

    def series(label: str, style: str, times: dict[int, float]) -> Series:
        points: list[Point] = []
        for position, time in times.items():
            workload = workloads[position]
            size = workload.axes.get(axis, 0) if axis else position + 1
            points.append(
                (size, time, f"{label}\n{workload.uuid[:8]} · {axis or 'number'} {size}\n{duration(time)}")
            )
        return Series(label, style, points)

    denominator, drawn = board.denominator, []
    sound = [row for row in board.rows if row.times and not row.failures and row is not denominator.row]
    for number, row in enumerate(sound[:COLOURS]):
        drawn.append(series(row.label, f"colour-{number}", row.times))
    if denominator.kind != "fastest":
        label = f"{denominator.name} (baseline)" if denominator.name else "reference"
        drawn.append(series(label, "baseline", denominator.latency_ms))
    floors = {
        p: cell.floor_ms for row in board.rows[:COLOURS] for p, cell in row.cells.items() if cell.floor_ms
    }
    drawn.append(series("floor: the same bytes or flops, at full speed", "floor", floors))
    return _chart("Latency against size", axis or "workload", drawn, (960, 340), duration, log_x=bool(axis))


def error_chart(token_errors: Sequence[tuple[int, float]], limit: float) -> Chart | None:
    """Errors of 0 are drawn at the bottom of the scale, and non-finite ones at its top."""
    if not token_errors:
        return None
    sizes = [error for _, error in token_errors if 0 < error < math.inf] + [limit] * (
        0 < limit < math.inf
    ) or [1.0]
    top = min(max(sizes), 1e30)
    bottom = max(min(sizes), top * 1e-9)
    points: dict[str, list[Point]] = {"error": [], "exact": [], "nonfinite": []}
    for token, error in token_errors:
        kind = "nonfinite" if not math.isfinite(error) else "error" if error > 0 else "exact"
        height = {"nonfinite": top * 3, "exact": bottom / 10}.get(kind) or min(max(error, bottom), top)
        points[kind].append((token, height, f"token {token}: {error:.3g}"))
    ends = (min(token_errors)[0], max(token_errors)[0])
    bar: list[Point] = [(token, limit, f"limit {limit:g}") for token in (ends[0] - 0.5, ends[1] + 0.5)]
    drawn = [
        Series("relative error", "error", points["error"]),
        Series("no error (off the scale)", "exact", points["exact"]),
        Series("not finite (off the scale)", "nonfinite", points["nonfinite"]),
        Series(f"limit, {limit:g}", "floor", bar if limit in sizes else []),
    ]
    return _chart("Relative error per token", "token", drawn, (960, 220), "{:.2g}".format, log_x=False)


def _chart(
    title: str,
    x_title: str,
    series: list[Series],
    size: tuple[int, int],
    y_text: Callable[[float], str],
    *,
    log_x: bool,
) -> Chart | None:
    series = [one for one in series if one.points]
    if not series:
        return None
    left, top, right, bottom = _LEFT, _TOP, size[0] - _RIGHT, size[1] - _BOTTOM
    xs = [x for one in series for x, _, _ in one.points]
    across = (_log if log_x and min(xs) > 0 else _linear)(xs, left + 14, right - 14)
    up = _log([y for one in series for _, y, _ in one.points], bottom - 10, top + 10)
    placed = []
    for one in series:
        points = [(across.place(x), up.place(y), tip) for x, y, tip in one.points]
        columns = defaultdict(list)
        for x, y, _ in points:
            columns[x].append(y)
        line = " ".join(f"{x},{median(ys):.1f}" for x, ys in sorted(columns.items()))
        placed.append(Series(one.label, one.style, points, line))
    x_ticks = [(across.place(x), f"{x:,.0f}") for x in _x_ticks(across, xs)]
    y_ticks = [(up.place(y), y_text(y)) for y in up.ticks]
    return Chart(title, x_title, *size, (left, top, right, bottom), x_ticks, y_ticks, placed)


def _x_ticks(across: _Scale, xs: list[float]) -> list[float]:
    """The sizes themselves where their labels have room, and round numbers otherwise."""
    sizes = sorted({x for x in xs if x == int(x)})
    if all(across.place(b) - across.place(a) >= _LABEL_WIDTH for a, b in pairwise(sizes)):
        return sizes
    return [x for x in across.ticks if x == int(x)]


def _log(values: list[float], start: float, end: float) -> _Scale:
    low, high = (min(max(math.log10(value), -100), 100) for value in (min(values), max(values)))
    if high - low < 0.6:  # wide enough for two ticks
        low, high = (low + high) / 2 - 0.3, (low + high) / 2 + 0.3
    steps = (1, 2, 5) if high - low <= 3.5 else (1,)
    decades = range(math.floor(low), math.ceil(high) + 1, 1 + int((high - low) // 8))
    ticks = [step * 10.0**decade for decade in decades for step in steps]
    return _Scale(
        lambda value: round(start + (math.log10(value) - low) / (high - low) * (end - start), 1),
        [tick for tick in ticks if low - 1e-9 <= math.log10(tick) <= high + 1e-9],
    )


def _linear(values: list[float], start: float, end: float) -> _Scale:
    low, high = min(values), max(values)
    if low == high:
        low, high = low - 1, high + 1
    decade = 10 ** max(0, math.floor(math.log10((high - low) / 8)))
    step = next(decade * factor for factor in (1, 2, 5, 10) if (high - low) / (decade * factor) <= 8)
    ticks: list[float] = [step * n for n in range(max(0, math.ceil(low / step)), math.floor(high / step) + 1)]
    return _Scale(lambda value: round(start + (value - low) / (high - low) * (end - start), 1), ticks)
