"""`harness traces export`."""

from collections.abc import Sequence
from typing import Annotated, TextIO

from harness.commands.base import Command
from harness.commands.export_traces.run import export_to
from harness.engine.engine import Engine
from harness.engine.options import Definitions
from harness.files.text import counted
from harness.render.report import Report
from harness.schema.options import Argument, Flag, Unchecked


class ExportTraces(Command, Definitions):
    """Write stored results as official traces, one a line. In Python, `out` may be a text stream."""

    out: Annotated[
        Unchecked[str | TextIO],
        Flag("A new file, or - to print them.", "FILE"),
        Argument("FILE", on_command_line=False),
    ] = "-"
    solutions: Annotated[Sequence[str], Flag("Only this solution.", "NAME")] = ()

    def execute(self, engine: Engine) -> Report:
        count, problems = export_to(self.out, self.definitions, self.solutions)
        return Report(list, dict, skipped=problems, remarks=[f"Exported {counted(count, 'result')}."])


COMMAND = ExportTraces
