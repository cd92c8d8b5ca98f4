"""What a job can ask for: a module each, whose function of the same name takes the job's `Run`."""

import pkgutil
from collections.abc import Callable

from harness.engine.referee.run import Run
from harness.engine.referee.tasks import judge as judge  # loaded while the referee starts
from harness.schema.result import Outcome


def find_task(name: str) -> Callable[[Run], Outcome]:
    return pkgutil.resolve_name(name if ":" in name else f"{__name__}.{name}:{name}")
