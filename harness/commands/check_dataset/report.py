"""A dataset's faults, for `dataset check`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from harness.commands.check_dataset.faults import Checked
from harness.dataset.load import Dataset
from harness.files.text import counted
from harness.render.datasets import identity, wrapped
from harness.render.report import Report
from harness.schema.problem import Problem

_SHOWN = {"error": 5, "warning": 1}  # of one kind in one file


def report(dataset: Dataset, checked: Checked, strict: bool, verbose: bool) -> Report:
    failed = checked.count("error") or (strict and checked.count("warning"))
    status = 1 if failed else 3 if checked.not_judged else 0
    return Report(
        lambda: fault_lines(dataset, checked, verbose), lambda: faults_json(dataset, checked), status
    )


def faults_json(dataset: Dataset, checked: Checked) -> dict[str, Any]:
    return identity(dataset) | {
        "faults": [asdict(fault) for fault in checked.faults],
        "summary": {
            "definitions": checked.definitions,
            "workloads": checked.workloads,
            "references_run": checked.references_run,
            "not_judged": checked.not_judged,
            "errors": checked.count("error"),
            "warnings": checked.count("warning"),
        },
    }


def fault_lines(dataset: Dataset, checked: Checked, verbose: bool) -> Iterator[str]:
    groups: dict[object, list[Problem]] = defaultdict(list)
    for fault in sorted(checked.faults, key=lambda f: (f.severity, f.path or "", f.line or 0)):
        cause = (
            fault.message if fault.code == "record" else checked.tensors.get(fault)
        )  # one code has several
        groups[fault.severity, fault.path, fault.code, cause].append(fault)
    for faults in groups.values():
        shown = len(faults) if verbose else _SHOWN[faults[0].severity]
        for fault in faults[:shown]:
            place = ":".join(str(part) for part in (fault.path, fault.line) if part is not None)
            headline, *details = fault.message.splitlines() or [""]
            yield f"{fault.severity}: {place}: {headline}"
            yield from (f"  {detail.strip()}" for detail in (*details, fault.remedy) if detail)
        if rest := faults[shown:]:
            yield f"  And {len(rest)} more like it in this file (--verbose shows them)."
            if lines := sorted({fault.line for fault in rest if fault.line}):
                yield from wrapped("  Lines " if lines[1:] else "  Line ", _runs(lines))
    if groups:
        yield ""
    counts = [counted(checked.count(severity), severity) for severity in ("error", "warning")]
    scope = f"{counted(checked.definitions, 'definition')} and {counted(checked.workloads, 'workload')}"
    yield f"{dataset.label}: {' and '.join(counts) if groups else 'no faults'} in {scope}."
    if checked.references_run is None:
        yield "No code was run. --run also judges the references."
    else:
        unjudged = f"; {checked.not_judged} could not be judged here" if checked.not_judged else ""
        yield f"The reference was run on {counted(checked.references_run, 'workload')}{unjudged}."


def _runs(numbers: list[int]) -> list[str]:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda item: item[1] - item[0])]
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
