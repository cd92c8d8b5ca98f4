"""Words for rankings and comparisons."""

from harness.results.leaderboard.standings import Testbed


def bench_text(bench: Testbed) -> str:
    timers = {"wall-clock": "CPU wall clock, no guide to speed on a GPU", None: "timer not recorded"}
    origin = "measured here" if bench.origin == "measured" else "imported"
    return f"{bench.hardware} · {timers.get(bench.timer, f'{bench.timer} timer')} · {origin}"


def ratio_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 999.5 or value == 0 else f"{value:#.3g}".rstrip(".")
