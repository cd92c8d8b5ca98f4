"""What a candidate's process says while it works, so that the referee knows it even if no reply comes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel

from harness.schema.dependencies import Dependencies
from harness.schema.failure import Failure
from harness.schema.result import Finding

# `examining` is the harness's own work, which the solution's allowance of time does not pay for.
Phase = Literal["running", "interpreting", "compiling", "examining"]


class Note(BaseModel, arbitrary_types_allowed=True):
    activity: Phase
    finding: Finding | None = None
    suspected: Failure | None = None  # it stands if the process dies or hangs while examining it
    dependencies: Dependencies | None = None  # all so far, when there are more


_listeners: list[Callable[[Note], None]] = []
_activities: list[Phase] = ["running"]


def send_to(listener: Callable[[Note], None]) -> None:
    _listeners.append(listener)
    os.register_at_fork(after_in_child=_listeners.clear)


def report(finding: Finding | None = None) -> bool:
    """Whether anyone listens. Without a finding, it says only that the work goes on."""
    _send(Note(activity=_activities[-1], finding=finding))
    return bool(_listeners)


@contextmanager
def busy(activity: Phase, suspected: Failure | None = None) -> Iterator[None]:
    _activities.append("examining" if "examining" in _activities else activity)
    _send(Note(activity=_activities[-1], suspected=suspected))
    try:
        yield
    finally:
        _activities.pop()
        _send(Note(activity=_activities[-1]))


def _send(note: Note) -> None:
    for listener in _listeners:
        listener(note)
