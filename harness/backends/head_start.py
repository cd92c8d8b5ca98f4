"""Starting a referee. Nothing slow is imported here, so a command can do it before anything else."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from harness.gpu.devices import environment_for
from harness.process.child import Child


def start_referee(device: str, spares: int) -> Child:
    """It and `spares` candidate processes load their libraries, and then wait for a `Worker`."""
    arguments = [device.partition(":")[0], str(spares)]
    return Child("harness.referee.main", arguments, environment=environment_for(device))


@contextmanager
def head_start(devices: Sequence[str]) -> Iterator[dict[str, Child]]:
    """Referees for a `Pool` to take over, by device. Until then they touch no GPU, so a guess will do."""
    with ExitStack() as stack:
        yield {device: stack.enter_context(closing(start_referee(device, spares=1))) for device in devices}
