"""Packing an entry, and saying what went in."""

import logging
from collections.abc import Iterator
from pathlib import Path

from harness.commands.pack import Pack
from harness.engine.engine import Engine
from harness.files.text import counted, size
from harness.files.writing import write_file
from harness.render.report import Report
from harness.schema.contest import CONTEST_KERNELS, TRACK_NAMES
from harness.schema.errors import InputError
from harness.schema.problem import Problem
from harness.solutions.entry import Entry
from harness.solutions.ignored import without_ignored
from harness.solutions.pack import IN_SUBFOLDER, solution_json
from harness.solutions.resolve import only_entry, resolve_entries, unknown_definition
from harness.solutions.rules import check_entry

log = logging.getLogger("harness")


def pack(engine: Engine, options: Pack) -> Entry:
    """Whatever would stop a submission is a warning."""
    dataset, out = engine.dataset(options.dataset), options.out
    entry = only_entry(resolve_entries([options.solution], dataset, options.definitions, require_known=False))
    if out.resolve() in (file.resolve() for file in entry.files):
        raise InputError("--out is one of the entry's own files", path=out, remedy="Name another file.")
    entry, name = without_ignored(entry), entry.solution.definition
    warnings = [w for w in entry.warnings if Path(w.path or "").resolve() != out.resolve()]
    if name not in (*dataset.definitions, *CONTEST_KERNELS):
        unknown = unknown_definition(name, dataset, entry)
        if options.dataset or name in TRACK_NAMES:
            raise unknown
        # It may well be for a dataset that we were not shown.
        warnings.append(Problem.of("unknown-definition", unknown, "warning"))
    warnings += check_entry(entry, dataset.definitions.get(name))
    write_file(out, solution_json(entry.solution))
    for warning in warnings:
        log.warning(warning)
    return entry


def report(entry: Entry, out: Path) -> Report:
    def lines() -> Iterator[str]:
        solution, spec = entry.solution, entry.solution.spec
        style = "writes into its outputs" if spec.destination_passing_style else "returns its outputs"
        yield f"{solution.name} by {solution.author}, for {solution.definition}"
        yield f"{spec.language}; {spec.entry_point} {style}"
        yield from (f"  packed    {s.path} ({size(len(s.content.encode()))})" for s in solution.sources)
        yield from (f"  left out  {name}: {reason}" for name, reason in entry.left_out)
        if any("/" in source.path for source in solution.sources):
            yield f"Note: {IN_SUBFOLDER}. `harness submit` gets round that for a repository's only entry."
        yield f"Wrote {counted(len(solution.sources), 'file')} to {out}, digest {solution.digest[:8]}."

    return Report(lines, dict)
