"""The tools that an agent sees. Each is a Bench method; none commits, pushes or writes the user's files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.bench import Bench
from harness.evaluation import flags
from harness.formats.errors import InputError, suggest
from harness.model.source import Source
from harness.render.report import Report

_SOLUTION = {
    "solution": "A folder with a config.toml, a solution .json, a .py file with `definition`, or `bundled`.",
    "source": "Python or Triton code that defines `run`, in place of `solution`. It needs `definition`.",
}


@dataclass(frozen=True)
class Tool:
    description: str
    method: Callable[..., Report]
    flags: type
    takes_solution: bool = False
    hidden: tuple[str, ...] = ()
    read_only: bool = False  # it runs no code and stores nothing, so a client need not ask its user

    @property
    def schema(self) -> dict[str, Any]:
        schema = flags.schema(self.flags)
        own = {name: {"type": "string", "description": text} for name, text in _SOLUTION.items()}
        keywords = {name: kind for name, kind in schema["properties"].items() if name not in self.hidden}
        properties = (own if self.takes_solution else {}) | keywords
        return {"type": "object", "properties": properties, "required": schema.get("required", [])}

    def call(self, bench: Bench, arguments: Mapping[str, Any]) -> Report:
        known = self.schema["properties"]
        if unknown := next((name for name in arguments if name not in known), None):
            remedy = suggest(unknown, known, f"The arguments are {', '.join(known)}.")
            raise InputError(f'there is no argument "{unknown}"', remedy=remedy)
        keywords = dict(arguments)
        if not self.takes_solution:
            return self.method(bench, **keywords)
        solution, source = keywords.pop("solution", None), keywords.pop("source", None)
        if (solution is None) == (source is None):
            raise InputError("give one of `solution` and `source`", remedy=" ".join(_SOLUTION.values()))
        return self.method(bench, solution if source is None else Source(source), **keywords)


TOOLS = {
    "list_definitions": Tool(
        "The dataset's operators, with their signatures and sizes.",
        Bench.list_dataset,
        flags.Selection,
        read_only=True,
    ),
    "describe_definition": Tool(
        "What an entry needs: signature, shapes, sizes, tolerances, rules and the reference.",
        Bench.describe_definition,
        flags.Describe,
        read_only=True,
    ),
    "evaluate": Tool(
        "Judge and time a kernel, and say what to fix first. Use `quick` while iterating.",
        Bench.evaluate,
        flags.Evaluate,
        takes_solution=True,
        hidden=("verbose", "breakdown"),
    ),
    "debug": Tool(
        "Why a kernel is wrong: the pattern in its error, and the smallest sizes that fail.",
        Bench.debug,
        flags.Debug,
        takes_solution=True,
        hidden=("out",),
    ),
    "tune": Tool(
        "Try values for module-level constants, #define or constexpr, as params: {NAME: [V1, V2]}.",
        Bench.tune,
        flags.Tune,
        takes_solution=True,
        hidden=("write",),
    ),
    "sanitize": Tool(
        "Find out-of-bounds accesses, races and uninitialised reads, each with its kernel and line.",
        Bench.sanitize,
        flags.Sanitize,
        takes_solution=True,
    ),
    "profile": Tool(
        "Say what bounds each launch of a kernel: throughput, occupancy, spills and stalls.",
        Bench.profile,
        flags.Profile,
        takes_solution=True,
        hidden=("out",),
    ),
    "leaderboard": Tool(
        "Every version evaluated so far, ranked by the contest's formula.",
        Bench.leaderboard,
        flags.Leaderboard,
        hidden=("html", "sources", "evaluate"),
        read_only=True,
    ),
}
