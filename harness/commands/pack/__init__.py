"""`harness pack`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import InDataset, OneSolution
from harness.schema.options import Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class Pack(Command, InDataset):
    """Write SOLUTION as the official JSON, and list what went in and what did not.

    Nothing is run. Whatever would stop `harness submit` is shown as a warning.
    """

    solution: OneSolution = "."
    out: Annotated[Path, Flag("The file to write.", "FILE")] = Path("solution.json")
    definitions: Annotated[
        Sequence[str], Flag("Pick one of several entries, or say what a .py file is for.", "NAME")
    ] = ()

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.pack.run import pack, report

        return report(pack(engine, self), self.out)


COMMAND = Pack
