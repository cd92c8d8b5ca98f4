"""The tools that an agent sees: the commands that offer one, less the options that are not for agents."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness import commands
from harness.bench import Bench
from harness.commands.base import Tool
from harness.render.report import Report
from harness.schema.errors import InputError, suggest
from harness.schema.source import Source

_SOLUTION = {
    "solution": "A folder with a config.toml, a solution .json, a .py file with `definition`, or `bundled`.",
    "source": "Python or Triton code that defines `run`, in place of `solution`. It needs `definition`.",
}


@dataclass(frozen=True)
class Offered:
    method: str
    tool: Tool

    @property
    def takes_solution(self) -> bool:
        """One that runs something takes it by name or as source."""
        return commands.load(self.method).always_runs

    @property
    def schema(self) -> dict[str, Any]:
        command = commands.load(self.method)
        whole = command.json_schema()
        properties: dict[str, Any] = {
            n: {"type": "string", "description": text} for n, text in _SOLUTION.items() if self.takes_solution
        }
        for option in command.declared():
            if option.flag.for_agents if option.flag else option.required:
                own = {
                    key: value for key, value in whole["properties"][option.name].items() if key != "title"
                }
                described = {"description": option.flag.help} if option.flag else {}
                properties[option.singular] = own.get("items", own) | described
                if option.repeats:
                    forms = ["array", "object"] if option.flag and option.flag.mapping else "array"
                    properties[option.name] = {"type": forms, "items": own["items"]}
        return {"type": "object", "properties": properties, "required": whole.get("required", [])}

    def call(self, bench: Bench, arguments: Mapping[str, Any]) -> Report:
        known, method = self.schema["properties"], getattr(bench, self.method)
        if unknown := next((name for name in arguments if name not in known), None):
            remedy = suggest(unknown, known, f"The arguments are {', '.join(known)}.")
            raise InputError(f'there is no argument "{unknown}"', remedy=remedy)
        keywords = dict(arguments)
        if not self.takes_solution:
            return method(**keywords)
        solution, source = keywords.pop("solution", None), keywords.pop("source", None)
        if (solution is None) == (source is None):
            raise InputError("give one of `solution` and `source`", remedy=" ".join(_SOLUTION.values()))
        return method(solution if source is None else Source(source), **keywords)


TOOLS = {
    tool.name: Offered(name, tool) for name in commands.COMMANDS if (tool := commands.load(name).for_agents)
}
