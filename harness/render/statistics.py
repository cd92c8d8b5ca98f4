"""Per-token statistics as CSV and as a plot."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.formats.errors import InputError
from harness.formats.text import one_line
from harness.model.result import TokenStatistics


def csv_lines(
    reference: TokenStatistics, solution: TokenStatistics | None, fields: Sequence[str], *, per_head: bool
) -> Iterator[str]:
    columns = _columns(reference, solution, fields)
    yield ",".join(["token", *(["head"] if per_head else []), *columns])
    for row, values in enumerate(zip(*columns.values(), strict=True)):
        place = divmod(row, reference.heads) if per_head else (row,)
        yield ",".join([*map(str, place), *(str(x) if isinstance(x, int) else f"{x:.6e}" for x in values)])


def check_plot(path: Path) -> None:
    """Before the run, so that a slow reference is not wasted."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise InputError("--plot needs matplotlib", remedy="Run `pip install matplotlib`.") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(
            "not a known kind of picture", path=path, remedy="End the name in .png, .svg or .pdf."
        )
    if not path.absolute().parent.is_dir():
        raise InputError("no such folder", path=path.parent, remedy="Create it, or plot somewhere else.")


def plot(
    path: Path,
    title: str,
    reference: TokenStatistics,
    solution: TokenStatistics | None,
    fields: Sequence[str],
    boundaries: Sequence[int],
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    heads = reference.heads
    for name, values in _columns(reference, solution, fields).items():
        for head in range(heads):
            # A log scale has no place for zeros, signs or non-finite values: those leave gaps.
            shown = [abs(x) if x and math.isfinite(x) else math.nan for x in values[head::heads]]
            if not all(map(math.isnan, shown)):
                label = (f"|{name}|" if name.endswith("mean") else name) + (
                    f", head {head}" if heads > 1 else ""
                )
                style = "--" if name.startswith("solution") else ":" if name == "error" else "-"
                axes.plot(shown, style, label=label, linewidth=1, marker="." if len(shown) <= 100 else None)
    for index, token in enumerate(boundaries):
        axes.axvline(token - 0.5, color="grey", linewidth=0.6, label=None if index else "new sequence")
    axes.set(xlabel="token", yscale="log")
    axes.set_title(one_line(title), parse_math=False)
    axes.grid(axis="y", alpha=0.3)
    if 0 < len(axes.get_legend_handles_labels()[1]) <= 28:
        figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=120)


def _columns(
    reference: TokenStatistics, solution: TokenStatistics | None, fields: Sequence[str]
) -> dict[str, list[float]]:
    columns = {name: getattr(reference, name) for name in fields}
    if solution:
        columns |= {f"solution_{name}": getattr(solution, name) for name in fields}
        columns["error"] = solution.error or []
    return columns
