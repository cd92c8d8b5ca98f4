"""`harness cache clear`."""

from collections.abc import Sequence
from typing import Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.files import caches
from harness.files.text import size
from harness.render.report import Report
from harness.schema.options import Argument


class ClearCache(Command):
    """Delete these caches, as `harness cache show` names them, or all. Stored results are never touched."""

    parts: Annotated[Sequence[str], Argument("PART")] = ()

    def execute(self, engine: Engine) -> Report:
        freed = caches.clear(self.parts)
        return Report(lambda: [f"Cleared {part}: {size(count)}." for part, count in freed.items()], dict)


COMMAND = ClearCache
