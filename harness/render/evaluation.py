"""A run's results for a terminal."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import click
from rich.cells import cell_len

from harness.contest.summary import Score, by_solution, score_of, track_scores
from harness.formats.text import counted, duration, one_line, printable
from harness.model.result import Finding, Result, errors_in
from harness.model.settings import Settings

_COLOURS = {"pass": "green", "fail": "red", "invalid": "yellow", "error": "magenta"}
_TIMERS = {
    "cupti": "CUPTI, cold L2",
    "cuda-events": "CUDA events, cold L2 (CUPTI is unavailable, so times include launch overhead)",
    "wall-clock": "wall clock on a CPU (says nothing of GPU speed)",
}
_DETAILED = 5  # failures spelt out for each solution
_LOG_LINES = 12


def render(
    results: Sequence[Result],
    dataset: str,
    workload_counts: Mapping[str, int],
    *,
    verbose: bool = False,
    breakdown: bool = False,
) -> str:
    """Text with colour codes, which `click.echo` drops when it is not writing to a terminal."""
    hardware = ", ".join(dict.fromkeys(one_line(result.environment.hardware) for result in results))
    timers = ", ".join(dict.fromkeys(_TIMERS[result.timer] for result in results if result.timer))
    lines = [
        f"Dataset: {one_line(dataset)}",
        f"Device:  {hardware}",
        *([f"Timer:   {timers}"] if timers else []),
    ]
    scores = []
    for group in by_solution(results):
        if group[0].role == "baseline":
            if any(result.verdict in ("fail", "error") for result in group):
                lines += [
                    "",
                    click.style(
                        f"Baseline {one_line(group[0].solution)} did not pass, so some speedups are missing",
                        bold=True,
                    ),
                ]
                lines += _failures([result for result in group if result.verdict != "invalid"], verbose)
            continue
        scores.append(score_of(group, workload_counts.get(group[0].definition, 0)))
        title = f"{one_line(group[0].solution)} on {one_line(group[0].definition)}"
        lines += ["", click.style(title, bold=True), click.style(_settings(group[0].settings), dim=True)]
        lines += _table(group, breakdown)
        lines += [_score_line(scores[-1]), *_compiled(group), *_warnings(group), *_failures(group, verbose)]
    lines += [f"\nTrack {track}: score {score:.3f}" for track, score in track_scores(scores).items()]
    verdicts = [result.verdict for result in results if result.role == "candidate"]
    tally = [
        click.style(f"{verdicts.count(v)} {v}", fg=colour) for v, colour in _COLOURS.items() if v in verdicts
    ]
    return "\n".join([*lines, "", ", ".join(tally)])


def align(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Columns after the first `left` are right-aligned."""
    widths = [max(cell_len(click.unstyle(cell)) for cell in column) for column in zip(*rows, strict=True)]

    def padded(index: int, cell: str) -> str:
        space = " " * (widths[index] - cell_len(click.unstyle(cell)))
        return cell + space if index < left else space + cell

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]


def describe(finding: Finding) -> str:
    output = f"{one_line(finding.output)}: " if finding.output else ""
    return f"[{one_line(finding.code)}] {output}{printable(finding.message)}".replace("\n", "\n    ")


def _settings(s: Settings) -> str:
    return (
        f"{s.judge} judge, atol {s.atol:g}, rtol {s.rtol:g}, matched ratio {s.matched_ratio:g}, "
        f"error limit {s.error_limit:g}, trials {s.trials}, warm-up {s.warmup}, iterations {s.iterations}, "
        f"seed {s.seed}" + ("; keys normalised" if s.normalize_keys else "")
    )


def _table(group: Sequence[Result], breakdown: bool) -> Iterator[str]:
    axes = [axis for axis in group[0].axes if not axis.startswith("len_")]  # those follow from another
    ordered = sorted(group, key=lambda r: (bool(r.edge_case), [r.axes.get(axis, 0) for axis in axes]))
    columns: dict[str, Callable[[Result], str]] = {
        "workload": _short_name,
        "verdict": lambda r: click.style(r.verdict, fg=_COLOURS[r.verdict]),
        "official": lambda r: r.official or "none",
        **{one_line(axis): lambda r, axis=axis: str(r.axes.get(axis, "-")) for axis in axes},  # type: ignore[misc]
        "error": lambda r: _number(r.max_token_error, ".1e"),
        "time": lambda r: duration(r.latency_ms),
        "spread": lambda r: _number(r.latency_ms and (r.spread_ms or 0) / r.latency_ms, ".0%"),
        "baseline": lambda r: duration(r.baseline_latency_ms),
        "speedup": lambda r: _number(r.speedup, ".2f"),
        "reference": lambda r: duration(r.reference_latency_ms),
        "GB/s": lambda r: _number(r.copy_share and r.bandwidth_gb_s, ".0f"),
        "of copy": lambda r: _number(r.copy_share, ".0%"),
    }
    cells = {title: [cell(result) for result in ordered] for title, cell in columns.items()}
    cells = {title: column for title, column in cells.items() if set(column) != {"-"}}
    heading, *rows = align([list(cells), *zip(*cells.values(), strict=True)], left=3)
    yield heading
    for result, row in zip(ordered, rows, strict=True):
        yield row
        if breakdown and result.launches:
            for launch in result.launches:
                gap = duration(abs(launch.gap_ms))
                after = f"  after a gap of {gap}" if launch.gap_ms > 0 else f"  overlapping by {gap}"
                name = one_line(launch.name[:70])
                yield f"    {duration(launch.duration_ms):>9}  {name}{after if launch.gap_ms else ''}"
            yield f"    {duration(result.wall_ms):>9}  on the host, launch and wait included (not ranked)"


def _short_name(result: Result) -> str:
    return (
        result.workload[:8] if re.fullmatch(r"[0-9a-f-]{32,}", result.workload) else one_line(result.workload)
    )


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _score_line(score: Score) -> str:
    parts = [f"{score.passed} of {counted(score.workloads, 'workload')} passed"]
    if score.workloads < score.dataset_workloads:
        parts[0] += f" (the dataset has {score.dataset_workloads})"
    if score.mean_latency_ms:
        parts.append(f"mean {duration(score.mean_latency_ms)}")
    if score.baseline and score.score:
        kind = "score" if score.workloads == score.dataset_workloads else "partial score"
        parts.append(
            f"{kind} {score.score:.3f} (geometric mean {score.geometric_mean:.3f}) "
            f"over {one_line(score.baseline)}, mean {duration(score.mean_baseline_latency_ms)}"
        )
    elif score.baseline:
        parts.append(
            "no score: not every workload was timed" if score.score is None else "score 0: a workload failed"
        )
    return "; ".join(parts)


def _compiled(group: Sequence[Result]) -> list[str]:
    rows = dict.fromkeys(
        (
            one_line(k.kernel),
            k.target,
            one_line(" ".join(f"{name}={value}" for name, value in k.constants.items())[:60]),
            *(_number(n, "d") for n in (k.num_warps, k.registers, k.spill_bytes, k.shared_bytes)),
        )
        for result in group
        for k in result.compiled
    )
    heading = ("kernel", "target", "constants", "warps", "registers", "spill bytes", "shared bytes")
    return ["", *align([heading, *rows], left=3)] if rows else []


def _warnings(group: Sequence[Result]) -> Iterator[str]:
    """One line for each kind, however many workloads have it."""
    kinds: dict[tuple[str, str | None], list[tuple[Result, Finding]]] = {}
    for result in group:
        for finding in result.findings:
            if finding.severity == "warning":
                kinds.setdefault((finding.code, finding.output), []).append((result, finding))
    for (result, finding), *others in kinds.values():
        more = len({other.workload for other, _ in others} - {result.workload})
        where = _short_name(result) + (f" and {more} more" if more else "")
        yield f"{click.style('warning', fg='yellow')} on {where}: {describe(finding)}"


def _failures(group: Sequence[Result], verbose: bool) -> Iterator[str]:
    failed = [result for result in group if result.verdict != "pass"]
    told: set[tuple[str, ...]] = set()
    for result in failed:
        findings = [describe(finding) for finding in errors_in(result.findings)]
        if not verbose and (len(told) == _DETAILED or tuple(findings) in told):
            continue
        told.add(tuple(findings))
        verdict = click.style(result.verdict, fg=_COLOURS[result.verdict], bold=True)
        yield f"\n{verdict} on {one_line(result.workload)}"
        yield from (f"  {finding}" for finding in findings)
        log = printable(result.log).strip().splitlines()
        if log and not any(result.log.strip() in finding.message for finding in result.findings):
            yield (
                "  log:" if verbose or len(log) <= _LOG_LINES else "  end of the log (--verbose shows more):"
            )
            yield from (f"  | {line}" for line in (log if verbose else [x[:200] for x in log[-_LOG_LINES:]]))
        if result.replay:
            yield f"  replay: {one_line(result.replay)}"
    if not verbose and len(failed) > len(told):
        yield f"\n{len(failed) - len(told)} more did not pass; --verbose or --json shows each."
