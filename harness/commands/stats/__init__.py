"""`harness stats`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import AnySolution, Definitions, InDataset, NormalizeKeys, Running
from harness.schema.options import Argument, Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class Stats(Command, InDataset, Definitions, Running):
    """Print the reference's output as CSV: a row a token, with its standard deviation.

    With a SOLUTION, its statistics and its relative error stand beside the reference's.
    """

    also = ("devices",)

    solution: Annotated[AnySolution | None, Argument("SOLUTION")] = None
    workload: Annotated[str, Flag("The workload whose uuid starts so.", "UUID_PREFIX")]
    output: Annotated[str | None, Flag("Which output to describe. Default: the first.", "NAME")] = None
    mean: Annotated[bool, Flag("Add the mean.")] = False
    max_abs: Annotated[bool, Flag("Add the largest magnitude.")] = False
    nonfinite: Annotated[bool, Flag("Add the count of NaNs and infinities.")] = False
    per_head: Annotated[bool, Flag("A row for each token and head.")] = False
    plot: Annotated[Path | None, Flag("Also draw them, on a log scale.", "FILE")] = None
    normalize_keys: NormalizeKeys = False

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.stats.report import check_plot, report
        from harness.commands.stats.run import describe

        if self.plot:
            check_plot(self.plot)
        return report(describe(engine, self), self.plot)


COMMAND = Stats
