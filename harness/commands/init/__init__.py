"""`harness init`."""

from typing import TYPE_CHECKING, Annotated, Literal

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import InDataset
from harness.schema.options import Argument, Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class Init(Command, InDataset):
    """Write a starter entry for DEFINITION into FOLDER (default: ./DEFINITION).

    It is laid out as the contest's starter kit is, and passes `harness evaluate` as written. The contest's
    definitions get a plain kernel in Triton or CUDA; others, and --language python, get the reference.
    No file is ever overwritten.
    """

    definition: Annotated[str, Argument("DEFINITION")]
    folder: Annotated[str | None, Argument("FOLDER")] = None
    name: Annotated[str, Flag("The solution's name. Default: AUTHOR-DEFINITION.")] = ""
    author: Annotated[str, Flag("Your team. Default: git's user.name.")] = ""
    language: Annotated[Literal["triton", "cuda", "python"], Flag("What it is written in.")] = "triton"

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.init.run import init

        return init(engine, self)


COMMAND = Init
