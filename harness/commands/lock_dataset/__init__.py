"""`harness dataset lock`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import Definitions, Running, Solutions
from harness.schema.options import Argument, Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class LockDataset(Command, Definitions, Running):
    """Record a revision of the dataset D in a small file that `harness regress` takes as OLD.

    It holds fingerprints, the references' statistics, and each SOLUTION's verdicts and times.
    """

    also = ("devices", "json")

    dataset: Annotated[str | None, Argument("D", in_python=False)] = None
    solutions: Solutions = ()
    out: Annotated[Path, Flag("The file to write.", "FILE")] = Path("dataset.lock")
    no_run: Annotated[bool, Flag("Record fingerprints only, and execute nothing.")] = False

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.lock_dataset.run import lock, report

        return report(lock(engine, self), self.out)


COMMAND = LockDataset
