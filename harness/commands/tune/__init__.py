"""`harness tune`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command, Tool
from harness.engine.engine import Engine
from harness.engine.options import AnyOperator, OneSolution, Seconds, Workloads
from harness.schema.options import Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class Tune(Command, Workloads, AnyOperator):
    """Find the fastest values for SOLUTION's constants. Each variant is judged before it is timed.

    They are module-level names in Python and Triton, and #define or constexpr ones in CUDA.
    """

    also = ("devices", "json")
    always_runs = True
    for_agents = Tool(
        "tune", "Try values for module-level constants, #define or constexpr, as params: {NAME: [V1, V2]}."
    )

    solution: OneSolution = "."
    params: Annotated[
        Sequence[str],
        Flag(
            "A constant and the values to try. Several give every combination.",
            "NAME=V1,V2,...",
            mapping=True,
        ),
    ] = ()
    budget: Annotated[Seconds | None, Flag("Seconds for the whole search.", "S")] = None
    write: Annotated[bool, Flag("Put the best values into the source files.", for_agents=False)] = False
    timeout: Annotated[
        Seconds | None, Flag("Seconds for a variant on a workload. Default: from the original's.", "S")
    ] = None

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.tune.report import report
        from harness.commands.tune.search import tune

        return report(tune(engine, self))


COMMAND = Tune
