"""Starting an entry, and packing one."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.contest.rules import CONTEST_KERNELS, TRACK_NAMES
from harness.evaluation.engine import Engine
from harness.evaluation.flags import Init, Pack, checked
from harness.formats.errors import InputError
from harness.formats.files import AnyPath
from harness.formats.text import encodable
from harness.formats.writing import replacing
from harness.model.problem import Problem
from harness.model.source import Named
from harness.solutions.entry import Entry, login_name
from harness.solutions.git import ask
from harness.solutions.ignored import without_ignored
from harness.solutions.pack import solution_json
from harness.solutions.resolve import resolve_entries, unknown_definition
from harness.submission.rules import check_entry
from harness.submission.starter import starter_files, write_new

log = logging.getLogger("harness")


def init(
    engine: Engine, name: str, folder: AnyPath | None, given: Mapping[str, Any]
) -> tuple[Path, list[str], str | None]:
    """The folder, the files written in it, and the dataset to evaluate on, if one was named."""
    flags = checked(Init, given)
    dataset = engine.dataset(flags)
    if name not in dataset.definitions and name in (*TRACK_NAMES, *CONTEST_KERNELS):
        raise unknown_definition(name, dataset)
    definition = dataset.definition(name)
    author = encodable(flags.get("author", "").strip() or ask(Path(), "config", "user.name") or login_name())
    title = encodable(flags.get("name", "").strip() or re.sub(r"[^\w.-]+", "-", f"{author.lower()}-{name}"))
    folder = Path(folder or re.sub(r"[^\w-]|^-", "_", name)[:200])
    files = starter_files(definition, name=title, author=author, language=flags.get("language", "triton"))
    write_new(folder, files)
    return folder, sorted(files), dataset.spec if "dataset" in flags else None


def pack(engine: Engine, argument: Named, given: Mapping[str, Any]) -> tuple[Entry, Path]:
    """Whatever would stop a submission is a warning."""
    flags = checked(Pack, given)
    dataset, out = engine.dataset(flags), flags.get("out", Path("solution.json"))
    entry, *others = entries = resolve_entries([argument], dataset, flags["definitions"], require_known=False)
    if others:
        choices = ", ".join(f"{entry.argument} ({entry.solution.definition})" for entry in entries)
        cause = f"{len(entries)} entries, and a solution file holds one"
        raise InputError(cause, path=str(argument), remedy=f"Name one, or add --definition: {choices}.")
    if out.resolve() in (file.resolve() for file in entry.files):
        raise InputError("--out is one of the entry's own files", path=out, remedy="Name another file.")
    entry, name = without_ignored(entry), entry.solution.definition
    warnings = [w for w in entry.warnings if Path(w.path or "").resolve() != out.resolve()]
    if name not in (*dataset.definitions, *CONTEST_KERNELS):
        unknown = unknown_definition(name, dataset, entry)
        if "dataset" in flags or name in TRACK_NAMES:
            raise unknown
        # It may well be for a dataset that we were not shown.
        warnings.append(Problem.of("unknown-definition", unknown, "warning"))
    warnings += check_entry(entry, dataset.definitions.get(name))
    with replacing(out) as stream:
        stream.write(solution_json(entry.solution))
    for warning in warnings:
        log.warning(warning)
    return entry, out
