"""`harness dataset diff`."""

from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import Definitions, Verbose
from harness.schema.options import Argument, Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class DiffDatasets(Command, Definitions):
    """Say what changed between two revisions, and which of it matters. Either may be a lock file."""

    also = ("json",)

    old: Annotated[str, Argument("OLD")]
    new: Annotated[str, Argument("NEW")]
    exit_code: Annotated[bool, Flag("Exit with status 1 if a change can alter a verdict.")] = False
    verbose: Verbose = False

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.diff_datasets.report import report
        from harness.dataset.revisions.diff import diff
        from harness.dataset.revisions.lock import open_revisions

        before, after, _ = open_revisions(self.old, self.new, self.definitions)
        return report(diff(before, after), self.exit_code, self.verbose)


COMMAND = DiffDatasets
