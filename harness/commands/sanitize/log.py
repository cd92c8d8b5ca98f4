"""compute-sanitizer's log, which has a record for each thread, as one fault for each place in the source."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from harness.engine.instruments import short_name

_PREFIX = "========="
_FRAME = re.compile(r"(?P<function>.+?)(?:\+0x[0-9a-f]+)?(?: in (?P<file>.+):(?P<line>\d+))?")
_ACCESS = re.compile(r"\b(Read|Write) access at (.+?)(?: \[(\d+) hazards?\])?$")
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) (?:errors?|hazards?)( were not printed)?")
_BUILT = re.compile(r".*/(?:solution_[0-9a-f]{20}|harness-build-[^/]+/sources)/(.+)")
_NOT_NEWS = ("COMPUTE-SANITIZER", "Target application returned an error")
_CODES = {
    r"Race reported": "race",
    r"[Uu]ninitialized": "uninitialized-read",
    r"misaligned": "misaligned-access",
    r"^Invalid .* read of size": "out-of-bounds-read",
    r"^Invalid .* (write|atomic) of size": "out-of-bounds-write",
    r"error detected|Deadlock": "bad-barrier",
}


@dataclass
class Fault:
    tool: str
    code: str
    message: str
    kernel: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None  # that line's text
    other: str | None = None  # FILE:LINE of a race's second access
    severity: Literal["error", "warning"] = "error"
    count: int = 1  # of accesses that the tool reported
    workloads: list[str] = field(default_factory=list)

    @property
    def identity(self) -> tuple[object, ...]:
        """A race is one fault, whichever of its accesses comes first."""
        places = frozenset({self.file and f"{self.file}:{self.line}", self.other})
        return self.tool, self.code, self.kernel, places


class Log(NamedTuple):
    faults: list[Fault]
    complaints: list[str]  # the tool's own troubles
    complete: bool  # it ends in a summary, and whatever that counts is accounted for
    unprinted: int


class _Frame(NamedTuple):
    function: str
    file: str | None
    line: int | None


def parse(text: str, tool: str, sources: Collection[str]) -> Log:
    """`sources` are the solution's paths. A fault is placed at its innermost frame in one of them."""
    faults: list[Fault] = []
    complaints, total, unprinted = [], None, 0
    for head, *details in _records(text):
        if summary := _SUMMARY.match(head):
            if summary[2]:
                unprinted = int(summary[1])
            else:
                total = int(summary[1])
        elif "Race reported" in head:
            faults += _races(tool, head, details, sources)
        elif head.startswith("Host API") or any(line.startswith("at ") for line in details):
            faults.append(_fault(tool, head, details, sources))
        elif not head.startswith(_NOT_NEWS):
            complaints.append(head)
    complete = total is not None and (total == 0 or bool(faults))
    return Log(merged(faults), list(dict.fromkeys(complaints)), complete, unprinted)


def merged(faults: Sequence[Fault]) -> list[Fault]:
    """Each once, as it was first seen."""
    distinct: dict[object, Fault] = {}
    for fault in faults:
        if (first := distinct.setdefault(fault.identity, fault)) is not fault:
            first.count += fault.count
            first.workloads = list(dict.fromkeys(first.workloads + fault.workloads))
            first.severity = min(first.severity, fault.severity)
    return list(distinct.values())


def _records(text: str) -> list[list[str]]:
    """A headline, then the indented lines under it."""
    records: list[list[str]] = []
    for line in text.splitlines():
        if line.startswith(_PREFIX) and (body := line.removeprefix(_PREFIX)).strip():
            if body.startswith("  ") and records:
                records[-1].append(body.strip())
            else:
                records.append([body.strip()])
    return records


def _fault(tool: str, head: str, details: Sequence[str], sources: Collection[str]) -> Fault:
    device: list[_Frame] = []
    host: list[_Frame] = []
    facts = []
    for line in details:
        if found := re.match(r"(at |Device Frame: ?|Host Frame: ?)(.+)", line):
            (host if found[1].startswith("Host") else device).append(_frame(found[2], sources))
        elif not line.startswith(("Saved host backtrace", "in ")):  # the second is a host frame's library
            facts.append(line)
    # In a library's kernel, the place to look is the solution's call of it.
    place = next((frame for frame in device + host if frame.file in sources), device[0] if device else None)
    message = head + "".join(f"{'.' * fact[0].isupper()} {fact}" for fact in facts)
    code = next((code for pattern, code in _CODES.items() if re.search(pattern, message)), "gpu-fault")
    if device and place and place not in device:
        message += (
            ". The line is that of the launch: the kernel has none in these sources (it needs -lineinfo)"
        )
    return Fault(
        tool,
        code,
        message,
        kernel=short_name(device[-1].function) if device else None,
        file=place.file if place else None,
        line=place.line if place else None,
        severity="error" if device else "warning",  # copying unset bytes, such as padding, does no harm
    )


def _races(tool: str, head: str, details: Sequence[str], sources: Collection[str]) -> Iterator[Fault]:
    first, *others = (found for line in (head, *details) if (found := _ACCESS.search(line)))
    here = _frame(first[2], sources)
    for second in others:
        there = _frame(second[2], sources)
        other = there.file and f"{there.file}:{there.line}"
        message = f"{first[1]} of shared memory with no barrier between it and a {second[1].lower()}"
        # The tool only warns of a race within a warp, on which libraries rely.
        excused = head.lower().startswith("warning") and not (here.file in sources or there.file in sources)
        yield Fault(
            tool,
            "race",
            message + (f" at {other}" if other else ""),
            kernel=short_name(here.function),
            file=here.file,
            line=here.line,
            other=other,
            severity="warning" if excused else "error",
            count=int(second[3] or 1),
        )


def _frame(text: str, sources: Collection[str]) -> _Frame:
    """A file of the solution's gets its path there."""
    found = _FRAME.fullmatch(text.strip())
    if not found or not found["file"]:
        return _Frame(found["function"] if found else text, None, None)
    path = found["file"]
    inside = _BUILT.fullmatch(path)  # a kernel that was compiled from text has a bare name instead
    name = PurePosixPath(path).name
    namesakes = [source for source in sources if PurePosixPath(source).name == name]
    own = inside[1] if inside else namesakes[0] if path == name and len(namesakes) == 1 else None
    return _Frame(found["function"], own if own in sources else path, int(found["line"]))
