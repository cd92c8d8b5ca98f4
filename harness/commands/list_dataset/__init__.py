"""`harness dataset list`."""

from typing import TYPE_CHECKING

from harness.commands.base import Command, Tool
from harness.engine.engine import Engine
from harness.engine.options import Selection

if TYPE_CHECKING:
    from harness.render.report import Report


class ListDataset(Command, Selection):
    """Show definitions, signatures and sizes; with a selection, its workloads too.

    D is a folder, `bundled` or hf:OWNER/NAME[@REVISION]. The default is $FIB_DATASET_PATH, else `bundled`.
    """

    also = ("json",)
    for_agents = Tool(
        "list_definitions", "The dataset's operators, with their signatures and sizes.", read_only=True
    )

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.list_dataset.report import report

        dataset = engine.dataset(self.dataset)
        definitions, pairs = dataset.selection(self.definitions, self.workloads)
        return report(dataset, definitions, pairs if self.definitions or self.workloads else None)


COMMAND = ListDataset
