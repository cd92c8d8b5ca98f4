"""Turns a solution's sources into a function, as the contest's builders do."""

from collections.abc import Callable

from harness.candidate.builders import native, python, sol_execbench
from harness.candidate.builders.cache import is_solution_module
from harness.candidate.builders.errors import BuildError, MissingTool
from harness.candidate.builders.python import missing_package
from harness.candidate.builders.signature import check_signature
from harness.formats.definition import Definition
from harness.formats.solution import Solution

__all__ = ["BuildError", "MissingTool", "build", "is_solution_module", "missing_package"]


def build(solution: Solution, definition: Definition, device: str) -> Callable[..., object]:
    """The solution's entry function. This runs its code, so call it in a process of its own.

    Raises BuildError when the solution is at fault, and MissingTool when this machine is.
    """
    sol_execbench.prepare(solution, device)
    builder = native if solution.spec.language in ("cpp", "cuda") else python
    function = builder.load_entry(solution, device)
    check_signature(function, definition, destination_passing=solution.spec.destination_passing_style)
    return sol_execbench.by_position(function, definition)
