"""What every command is. Its `__init__.py` loads before any process starts, so `execute` imports its work."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from harness.engine.engine import Engine
from harness.schema.options import Options

if TYPE_CHECKING:
    from harness.render.report import Report


class Tool(NamedTuple):
    """How an agent sees a command. None may commit, push or write the user's files."""

    name: str
    description: str
    read_only: bool = False  # it runs no code and stores nothing, so a client need not ask its user


class Command(Options, ABC):
    """Its fields are its options, and its docstring is its help."""

    also: ClassVar[tuple[str, ...]] = ()  # the command line's own flags, of `frontends.cli.options`
    always_runs: ClassVar[bool] = False  # so its processes may start while its options are checked
    for_agents: ClassVar[Tool | None] = None

    @abstractmethod
    def execute(self, engine: Engine) -> "Report": ...
