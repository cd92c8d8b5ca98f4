"""`harness sanitize`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from harness.commands.base import Command, Tool
from harness.engine.engine import Engine
from harness.engine.options import AnyOperator, NormalizeKeys, Solutions, Workloads
from harness.schema.options import Flag

if TYPE_CHECKING:
    from harness.render.report import Report

SanitizerTool = Literal["memcheck", "racecheck", "initcheck", "synccheck"]


class Sanitize(Command, Workloads, AnyOperator):
    """Run SOLUTION under compute-sanitizer, and give each fault once, with its kernel and line.

    It takes a few workloads that span the sizes, and for racecheck the two smallest of them. On a CPU,
    Triton's interpreter checks the bounds of every access. Outputs are not judged.
    """

    also = ("devices", "json")
    always_runs = True
    for_agents = Tool(
        "sanitize",
        "Find out-of-bounds accesses, races and uninitialised reads, each with its kernel and line.",
    )

    solutions: Solutions = ()
    tools: Annotated[
        Sequence[SanitizerTool], Flag("Only this tool. Default: all four; on a CPU, memcheck.")
    ] = ()
    edge_cases: Annotated[bool, Flag("Also check valid inputs that the dataset lacks.")] = False
    normalize_keys: NormalizeKeys = False

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.sanitize.report import report
        from harness.commands.sanitize.run import sanitize

        return report(sanitize(engine, self))


COMMAND = Sanitize
