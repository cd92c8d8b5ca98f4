"""`harness dataset check`."""

from typing import TYPE_CHECKING, Annotated

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.engine.options import Running, Selection, Verbose
from harness.schema.options import Flag

if TYPE_CHECKING:
    from harness.render.report import Report


class CheckDataset(Command, Selection, Running):
    """Report every fault in one pass. Without --run, none of the dataset's code is executed.

    D is a folder, `bundled` or hf:OWNER/NAME[@REVISION]. The default is $FIB_DATASET_PATH, else `bundled`.
    """

    also = ("devices", "json")

    run: Annotated[bool, Flag("Also run and judge the references. This executes the dataset's code.")] = False
    strict: Annotated[bool, Flag("Exit with status 1 on warnings too.")] = False
    verbose: Verbose = False

    def execute(self, engine: Engine) -> "Report":
        from harness.commands.check_dataset.faults import check
        from harness.commands.check_dataset.report import report
        from harness.engine import loop
        from harness.engine.plan import plan

        dataset = engine.dataset(self.dataset)
        definitions, pairs = dataset.selection(self.definitions, self.workloads)
        found = check(dataset, definitions, pairs)
        if self.run:
            found.references_run = 0
            jobs = plan(dataset, found.runnable(pairs), settings=self.settings)
            for job, outcome in loop.run(engine, jobs, dataset):
                found.add_reference(dataset, job.definition, job.workload, outcome.reference)
        return report(dataset, found, self.strict, self.verbose)


COMMAND = CheckDataset
