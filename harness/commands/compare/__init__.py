"""`harness compare`."""

from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import Definitions, InDataset
from harness.schema.options import Argument

if TYPE_CHECKING:
    from harness.render.report import Report


class Compare(Command, InDataset, Definitions):
    """Compare the stored results of A and B, workload by workload. Nothing is run.

    Each is a solution's NAME (its latest version), NAME~1 (the version before), NAME@DIGEST as the
    leaderboard shows it, or a SOLUTION as `harness evaluate` takes it. A alone is compared with its version
    before. The exit status is 1 if B, the newer one, fails.
    """

    also = ("json", "csv", "markdown")

    a: Annotated[str, Argument("A")]
    b: Annotated[str | None, Argument("B")] = None

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.compare.comparison import compare
        from harness.commands.compare.report import report

        return report(*compare(engine.dataset(self.dataset), self))


COMMAND = Compare
