"""`harness profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command, Tool
from harness.engine.engine import Engine
from harness.engine.options import AnyOperator, AnySolution, NormalizeKeys, OneSolution
from harness.schema.options import Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class Profile(Command, AnyOperator):
    """Run SOLUTION's own launches under Nsight Compute, and say what bounds each.

    Where there are no counters to be had, it says why, and gives launches, gaps, registers and the floor.
    """

    also = ("devices", "json")
    always_runs = True
    for_agents = Tool(
        "profile", "Say what bounds each launch of a kernel: throughput, occupancy, spills and stalls."
    )

    solution: OneSolution = "."
    workload: Annotated[str | None, Flag("Default: the one of median size.", "UUID_PREFIX")] = None
    baseline: Annotated[AnySolution | None, Flag("Profile this one too, side by side.", "SOLUTION")] = None
    out: Annotated[
        Path | None,
        Flag("A new file for the report. Default: one in the cache.", "FILE.ncu-rep", for_agents=False),
    ] = None
    normalize_keys: NormalizeKeys = False

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.profile.report import report
        from harness.commands.profile.run import profile

        return report(profile(engine, self))


COMMAND = Profile
