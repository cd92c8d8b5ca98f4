"""What the coordinator and the referee say to each other."""

from harness.schema.dependencies import Dependencies
from harness.schema.result import Environment, Outcome
from harness.schema.settings import Record


class Started(Record):
    """The referee's first message."""

    environment: Environment
    tensor_path: str  # its name for the file that a job's stored tensors come in


class ReferenceRunning(Record):
    """Sent as the dataset's code starts and stops, since it may hang."""

    running: bool


class AwaitingGpu(Record):
    """Sent as a wait for the GPU's lease begins and ends, since that may take any time."""

    waiting: bool


class Finished(Record):
    """The reply to a `Job`."""

    outcome: Outcome
    replace: bool  # the referee cannot be used again
    kept: Dependencies | None = None  # it now suits only this reference, and only while these are unchanged


class Reset(Record):
    """Forget every solution, and keep this many candidate processes ready. It has no reply."""

    spares: int
    batch: bool = False  # many solutions will follow, so it is worth a fork server
