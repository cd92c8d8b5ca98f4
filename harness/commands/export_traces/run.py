"""Stored results, as official traces."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TextIO, cast

import click

from harness.files.reading import AnyPath
from harness.files.text import counted
from harness.files.writing import replacing
from harness.formats.flashinfer.trace import Trace
from harness.results.store.convert import trace_of
from harness.results.store.results import Store
from harness.schema.errors import InputError, suggest
from harness.schema.problem import Problem
from harness.schema.workload import Workload


def export_to(
    out: AnyPath | TextIO, definitions: Sequence[str], solutions: Sequence[str]
) -> tuple[int, list[Problem]]:
    """How many were written, and the store's damaged rows."""
    out = cast(TextIO, click.open_file("-", "w", encoding="utf-8")) if out == "-" else out
    if isinstance(out, str | PathLike) and Path(out).is_file():  # a record that people append to
        raise InputError("this file exists already", path=out, remedy="Name a new one.")
    skipped: Counter[str] = Counter()
    with Store.open(create=False) as store:
        traces, count = export_traces(store, definitions, solutions, skipped), 0
        if first := next(traces, None):
            with replacing(Path(out)) if isinstance(out, str | PathLike) else nullcontext(out) as stream:
                for trace in chain([first], traces):
                    print(trace.model_dump_json(), file=stream)
                    count += 1
    for reason, number in skipped.items():
        logging.getLogger("harness").info(f"Left out {counted(number, 'result')} {reason}.")
    if not count:
        if store.problems:
            raise store.problems[0].as_error()
        raise InputError("no stored results to export", remedy="`harness leaderboard` shows what is stored.")
    return count, store.problems


def export_traces(
    store: Store, definitions: Sequence[str], solutions: Sequence[str], skipped: Counter[str]
) -> Iterator[Trace]:
    """Counts in `skipped`, by reason, the selected results that the official format cannot tell truly."""
    snapshot = store.snapshot()
    versions = [snapshot.solutions[m.solution] for m in snapshot.measurements]
    for kind, asked, stored in (
        ("definition", definitions, {version.definition for version in versions}),
        ("solution", solutions, {version.name for version in versions}),
    ):
        for name in asked:
            if name not in stored:
                remedy = suggest(name, stored, "`harness leaderboard` shows what is stored.")
                raise InputError(f'no stored result is for the {kind} "{name}"', remedy=remedy)
    latest = {(version.name, version.definition): version.digest for version in versions if version.digest}
    for m, version in zip(snapshot.measurements, versions, strict=True):
        if (definitions and version.definition not in definitions) or (
            solutions and version.name not in solutions
        ):
            continue
        if version.digest and version.digest != latest[version.name, version.definition]:
            skipped["of an earlier version, which a trace could not tell from the last"] += 1
        elif (record := store.details(m.id)) is None:
            continue
        elif isinstance(record, Trace):
            yield record
        elif record.edge_case is not None or record.settings.normalize_keys:
            skipped["on inputs other than the workload's"] += 1
        elif record.settings.sol_tolerance:
            skipped["by a workload's own tolerance, which is not the contest's rule"] += 1
        elif trace := trace_of(record, Workload.model_validate_json(snapshot.workloads[m.workload].body)):
            yield trace
        else:
            skipped["with no official status, or no time"] += 1
