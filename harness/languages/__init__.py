"""Turns a solution's sources into a function, as the contest's builders do."""

from collections.abc import Callable

from harness.formats import by_position, format_of
from harness.languages.cache import is_solution_module, package_folder
from harness.languages.native import build as native
from harness.languages.python import build as python
from harness.languages.python.build import missing_package
from harness.languages.signature import check_signature
from harness.schema.definition import Definition
from harness.schema.failure import BuildError, MissingTool
from harness.schema.solution import Solution

__all__ = ["BuildError", "MissingTool", "build", "is_solution_module", "missing_package"]


def build(solution: Solution, definition: Definition, device: str) -> Callable[..., object]:
    """The solution's entry function. This runs its code, so call it in a process of its own.

    Raises BuildError when the solution is at fault, and MissingTool when this machine is.
    """
    format_of(solution).prepare_build(solution, device != "cpu", lambda: package_folder(solution))
    builder = native if solution.spec.language in ("cpp", "cuda") else python
    function = builder.load_entry(solution, device)
    check_signature(function, definition, destination_passing=solution.spec.destination_passing_style)
    return by_position(function, definition)
