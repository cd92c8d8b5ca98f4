"""`harness pack`."""

from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import replacing, say, warn
from harness.dataset.load import open_dataset
from harness.formats.errors import InputError
from harness.formats.text import counted, one_line, size
from harness.model.problem import Problem
from harness.solutions.pack import IN_SUBFOLDER, solution_json
from harness.solutions.resolve import CONTEST_KERNELS, TRACK_NAMES, resolve_entries, unknown_definition
from harness.submission.rules import check_entry


@click.command("pack")
@click.argument("argument", metavar="[SOLUTION]", default=".")
@click.option(
    "--out", type=click.Path(path_type=Path), default="solution.json", show_default=True, metavar="FILE"
)
@options.dataset
@click.option(
    "--definition", metavar="NAME", help="Pick one of several entries, or say what a .py file is for."
)
def command(argument: str, out: Path, dataset: str | None, definition: str | None) -> None:
    """Write SOLUTION as the official JSON, and list what went in and what did not.

    Nothing is run. Whatever would stop `harness submit` is shown as a warning.
    """
    data = open_dataset(dataset)
    entries = resolve_entries([argument], data, [definition] if definition else [], require_known=False)
    if len(entries) > 1:
        choices = ", ".join(f"{entry.argument} ({entry.solution.definition})" for entry in entries)
        remedy = f"Name one, or add --definition: {choices}."
        raise InputError(
            f"{len(entries)} entries, and a solution file holds one", path=argument, remedy=remedy
        )
    (entry,) = entries
    solution = entry.solution
    if out.resolve() in (file.resolve() for file in entry.files):
        raise InputError("--out is one of the entry's own files", path=out, remedy="Name another file.")
    warnings = [w for w in entry.warnings if Path(w.path or "").resolve() != out.resolve()]
    if solution.definition not in (*data.definitions, *CONTEST_KERNELS):
        unknown = unknown_definition(solution.definition, data, entry)
        if dataset or solution.definition in TRACK_NAMES:
            raise unknown
        # It may well be for a dataset that we were not shown.
        warnings.append(Problem.of("unknown-definition", unknown, "warning"))
    warnings += check_entry(entry, data.definitions.get(solution.definition))
    with replacing(out) as stream:
        stream.write(solution_json(solution))

    style = "writes into its outputs" if solution.spec.destination_passing_style else "returns its outputs"
    say(one_line(f"{solution.name} by {solution.author}, for {solution.definition}"))
    say(one_line(f"{solution.spec.language}; {solution.spec.entry_point} {style}"))
    for source in solution.sources:
        say(f"  packed    {one_line(source.path)} ({size(len(source.content.encode()))})")
    for name, reason in entry.left_out:
        say(f"  left out  {one_line(name)}: {reason}")
    if any("/" in source.path for source in solution.sources):
        say(f"Note: {IN_SUBFOLDER}. `harness submit` gets round that if this is the repository's only entry.")
    say(f"Wrote {counted(len(solution.sources), 'file')} to {out}, digest {solution.digest[:8]}.")
    warn(*warnings)
