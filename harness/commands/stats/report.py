"""Per-token statistics as CSV and as a plot."""

import math
from collections.abc import Iterator
from pathlib import Path

from harness.commands.stats.run import Description
from harness.files.reading import AnyPath
from harness.files.text import one_line
from harness.files.writing import replacing_bytes
from harness.render.findings import finding_text
from harness.render.report import Report
from harness.schema.errors import InputError
from harness.schema.result import errors_in


def report(found: Description, plot: AnyPath | None) -> Report:
    if plot and found.columns:
        _plot(found, plot)
    remarks = [f"warning: {finding_text(finding)}" for finding in errors_in(found.findings)]
    return Report(lambda: _csv(found), lambda: found.columns, found.exit_status, found.skipped, remarks)


def check_plot(file: AnyPath) -> None:
    """Before the run, so that a slow reference is not wasted."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise InputError("--plot needs matplotlib", remedy="Run `pip install matplotlib`.") from None
    path = Path(file)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(
            "not a known kind of picture", path=path, remedy="End the name in .png, .svg or .pdf."
        )
    if not path.absolute().parent.is_dir():
        raise InputError("no such folder", path=path.parent, remedy="Create it, or plot somewhere else.")


def _csv(found: Description) -> Iterator[str]:
    if found.columns:
        yield ",".join(["token", *(["head"] if found.heads else []), *found.columns])
    for row, values in enumerate(zip(*found.columns.values(), strict=True)):
        place = divmod(row, found.heads) if found.heads else (row,)
        yield ",".join([*map(str, place), *(str(x) if isinstance(x, int) else f"{x:.6e}" for x in values)])


def _plot(found: Description, file: AnyPath) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    heads = found.heads or 1
    for name, values in found.columns.items():
        for head in range(heads):
            # A log scale has no place for zeros, signs or non-finite values: those leave gaps.
            shown = [abs(x) if x and math.isfinite(x) else math.nan for x in values[head::heads]]
            if not all(map(math.isnan, shown)):
                label = (f"|{name}|" if name.endswith("mean") else name) + f", head {head}" * (heads > 1)
                style = "--" if name.startswith("solution") else ":" if name == "error" else "-"
                axes.plot(shown, style, label=label, linewidth=1, marker="." if len(shown) <= 100 else None)
    for index, token in enumerate(found.boundaries):
        axes.axvline(token - 0.5, color="grey", linewidth=0.6, label=None if index else "new sequence")
    axes.set(xlabel="token", yscale="log")
    axes.set_title(one_line(found.title), parse_math=False)
    axes.grid(axis="y", alpha=0.3)
    if 0 < len(axes.get_legend_handles_labels()[1]) <= 28:
        figure.legend(loc="outside right upper", fontsize="small")
    with replacing_bytes(Path(file)) as stream:
        figure.savefig(stream, format=Path(file).suffix[1:].lower(), dpi=120)
