"""`harness dataset add`."""

from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import Described
from harness.schema.options import Argument, Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class AddToDataset(Command, Described):
    """Keep any operator in FOLDER as official files.

    The reference is run once at each size, to learn the shapes and types of its outputs.
    """

    also = ("devices", "json")

    folder: Annotated[str, Argument("FOLDER")]
    name: Annotated[str | None, Flag("The definition's. Default: that of the reference's file.", "NAME")] = (
        None
    )

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.add_to_dataset.run import add, report

        return report(add(engine, self))


COMMAND = AddToDataset
