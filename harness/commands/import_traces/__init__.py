"""`harness traces import`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.schema.options import Argument

if TYPE_CHECKING:
    from harness.render.report import Report


class ImportTraces(Command):
    """Add the results in trace files, folders of them or datasets. Each goes in once."""

    paths: Annotated[Sequence[Path], Argument("PATH")]

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.import_traces.run import import_paths, report

        return report(import_paths(self.paths))


COMMAND = ImportTraces
