"""`harness dataset pull`."""

from typing import TYPE_CHECKING

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import Selection

if TYPE_CHECKING:
    from harness.render.report import Report


class PullDataset(Command, Selection):
    """Download a hub dataset, hf:OWNER/NAME[@REVISION], ahead of time, for use offline."""

    also = ("json",)

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.pull_dataset.run import pull

        return pull(engine.dataset(self.dataset), self)


COMMAND = PullDataset
