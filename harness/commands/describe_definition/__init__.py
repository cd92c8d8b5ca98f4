"""`harness dataset describe`."""

from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command, Tool
from harness.engine.engine import Engine
from harness.engine.options import InDataset
from harness.schema.options import Argument

if TYPE_CHECKING:
    from harness.render.report import Report


class DescribeDefinition(Command, InDataset):
    """Show all that is needed to write an entry: signature, sizes, tolerances, rules and the reference."""

    also = ("json",)
    for_agents = Tool(
        "describe_definition",
        "What an entry needs: signature, shapes, sizes, tolerances, rules and the reference.",
        read_only=True,
    )

    definition: Annotated[str, Argument("DEFINITION")]

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.describe_definition.report import report

        dataset = engine.dataset(self.dataset)
        return report(dataset, dataset.definition(self.definition))


COMMAND = DescribeDefinition
