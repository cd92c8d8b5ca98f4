"""What `sanitize` found: each fault once, then what each tool made of each workload."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

from harness.commands.sanitize.log import Fault
from harness.commands.sanitize.run import Check, Sanitization, Sanitized
from harness.files.text import axes_text, counted, one_line, printable
from harness.render.report import Block, Report, Styled
from harness.render.table import Table

_LOG_LINES = 8


def report(run: Sanitization) -> Report:
    return Report(lambda: _blocks(run), lambda: _document(run), run.exit_status, run.skipped)


def _document(run: Sanitization) -> dict[str, Any]:
    def named(each: Sanitized, record: Check | Fault) -> dict[str, Any]:
        return {"solution": each.solution.name, "definition": each.solution.definition, **asdict(record)}

    return {
        "hardware": run.hardware,
        "checker": "interpreter" if run.interpreted else "compute-sanitizer",
        "faults": [named(each, fault) for each in run.solutions for fault in each.faults],
        "checks": [named(each, check) for each in run.solutions for check in each.checks],
    }


def _blocks(run: Sanitization) -> Iterator[Block]:
    yield f"Dataset: {run.dataset.label}"
    yield f"Device:  {run.hardware}"
    if run.interpreted:
        yield "Checks:  the bounds of every access in a Triton kernel; races and unset memory need a GPU"
    for each in run.solutions:
        yield from ("", Table(title=f"{each.solution.name} on {each.solution.definition}"))
        for fault in each.faults:
            yield from (*_fault(fault), "")
        yield _table(each.checks)
        yield from _remarks(each.checks)
        yield _tally(each)


def _fault(fault: Fault) -> Iterator[str]:
    label = click.style(fault.severity, fg="red" if fault.severity == "error" else "yellow", bold=True)
    place = f" in {fault.kernel}" * bool(fault.kernel) + f" at {fault.file}:{fault.line}" * bool(fault.file)
    yield Styled(f"{label} [{fault.code}]{one_line(place)}")
    yield from [f"  | {fault.source}"] if fault.source else ()
    yield f"  {fault.message}"
    if fault.kernel and not fault.file:
        yield "  The kernel has no line information: compile it with -lineinfo."
    more = f" and {len(fault.workloads) - 1} more" * (len(fault.workloads) > 1)
    yield f"  {fault.tool}: {counted(fault.count, 'report')}, on workload {fault.workloads[0]}{more}"


def _table(checks: list[Check]) -> Table:
    tools = list(dict.fromkeys(check.tool for check in checks))
    statuses = {(check.workload, check.tool): check.status for check in checks}
    table = Table(["workload", "axes", *tools], optional=["axes"])
    for workload, axes in {check.workload: check.axes for check in checks}.items():
        row: list[str] = [statuses.get((workload, tool), "-") for tool in tools]
        colour = "red" if {"faults", "failed"} & {*row} else "yellow" if "unchecked" in row else ""
        table.add([workload[:8] if len(workload) >= 32 else workload, axes_text(axes), *row], colour)
    return table


def _remarks(checks: list[Check]) -> Iterator[str]:
    """Each once."""
    for check in {check.message: check for check in reversed(checks) if check.message}.values():
        tools = ", ".join(dict.fromkeys(other.tool for other in checks if other.message == check.message))
        lead = tools if check.status == "faults" else f"{check.status} ({tools})"
        yield Styled(f"{lead}: {printable(check.message)}".replace("\n", "\n    "))
        if check.log.strip() not in check.message:
            yield from (f"  | {line[:200]}" for line in check.log.strip().splitlines()[-_LOG_LINES:])


def _tally(each: Sanitized) -> str:
    errors = sum(fault.severity == "error" for fault in each.faults)
    unfinished = sum(check.status in ("failed", "unchecked") for check in each.checks)
    if unfinished == len(each.checks):
        return "Nothing was checked."
    found = counted(errors, "fault") if errors else "No faults"
    return (
        f"{found}; {unfinished} of {len(each.checks)} checks did not finish." if unfinished else f"{found}."
    )
