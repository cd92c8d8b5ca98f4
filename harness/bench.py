"""Every use of the product, as a method. Nothing here prints or exits.

Methods import what they need as they run: a run's processes start while pydantic loads, and listing a dataset
does not wait for the submission code.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, TextIO, TypeVar, Unpack, cast

from harness.evaluation.engine import Engine, Progress
from harness.formats.scratch import clear_abandoned

if TYPE_CHECKING:
    from harness.evaluation import flags as f
    from harness.formats.files import AnyPath
    from harness.model.result import Result
    from harness.model.source import Named
    from harness.render.evaluation import EvaluationReport
    from harness.render.report import Report, TableReport

logging.getLogger("harness").addHandler(logging.NullHandler())

Method = TypeVar("Method", bound=Callable[..., Any])


def _in_turn(method: Method) -> Method:
    @functools.wraps(method)
    def call(self: Bench, *arguments: Any, **keywords: Any) -> Any:
        with self._engine.turn():
            return method(self, *arguments, **keywords)

    return cast(Method, call)


class Bench:
    """A dataset, and devices or a Ray cluster to run on. Its processes stay warm until it is closed.

    Each method is a command, and its keywords are that command's flags. Bad input raises InputError.
    """

    def __init__(
        self,
        dataset: AnyPath | None = None,
        *,
        device: str | None = None,
        devices: Sequence[str] = (),
        ray: str | None = None,
        on_progress: Progress | None = None,
    ) -> None:
        """`on_progress` gets the workloads done, their total, and the definition of the last."""
        names = [devices] if isinstance(devices, str) else list(devices)
        self._engine = Engine(dataset, [device, *names] if device else names, ray, on_progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End its processes. Another run would start new ones."""
        self._engine.close()
        clear_abandoned()

    @_in_turn
    def evaluate(
        self,
        *solutions: Named,
        on_result: Callable[[Result], object] | None = None,
        **flags: Unpack[f.Evaluate],
    ) -> EvaluationReport:
        """Judge and time solutions. `on_result` gets each result as it arrives."""
        self._engine.head_start()
        from harness.evaluation.evaluate import evaluate
        from harness.render.evaluation import EvaluationReport

        evaluation = evaluate(self._engine, solutions, flags, on_result)
        return EvaluationReport(evaluation, flags.get("verbose", False), flags.get("breakdown", False))

    @_in_turn
    def watch(self, *solutions: Named, **flags: Unpack[f.Evaluate]) -> Iterator[EvaluationReport]:
        """Evaluate now, and again whenever a source file is saved, for as long as the caller asks."""
        self._engine.head_start()
        from harness.evaluation.watch import on_every_save

        return on_every_save(self._engine, solutions, flags, lambda: self.evaluate(*solutions, **flags))

    @_in_turn
    def stats(self, solution: Named | None = None, **flags: Unpack[f.Stats]) -> Report:
        """Per-token statistics of one workload's output: the reference's, and a solution's beside them."""
        from harness.evaluation.describe import describe
        from harness.render import statistics

        if plot := flags.get("plot"):
            statistics.check_plot(plot)
        return statistics.report(describe(self._engine, solution, flags), plot)

    @_in_turn
    def debug(self, solution: Named = ".", **flags: Unpack[f.Debug]) -> Report:
        """Why a solution is wrong: the pattern in its error, the smallest sizes, and a script that fails."""
        self._engine.head_start()
        from harness.diagnosis.debug import debug
        from harness.render.debug import report

        return report(debug(self._engine, solution, flags))

    @_in_turn
    def tune(self, solution: Named = ".", **flags: Unpack[f.Tune]) -> Report:
        """Find the fastest values for a solution's constants. Each variant is judged before it is timed."""
        self._engine.head_start()
        from harness.render.tuning import report
        from harness.tuning.search import tune

        return report(tune(self._engine, solution, flags))

    @_in_turn
    def sanitize(self, *solutions: Named, **flags: Unpack[f.Sanitize]) -> Report:
        """Each bad access, race and uninitialised read, with its kernel and line. Outputs are not judged."""
        from harness.diagnosis.sanitize import sanitize
        from harness.render.sanitize import report

        return report(sanitize(self._engine, solutions, flags))

    @_in_turn
    def profile(self, solution: Named = ".", **flags: Unpack[f.Profile]) -> Report:
        """What bounds each of a solution's launches on one workload, by Nsight Compute."""
        self._engine.head_start()
        from harness.diagnosis.profile import profile
        from harness.render.profile import report

        return report(profile(self._engine, solution, flags))

    @_in_turn
    def init(self, definition: str, folder: AnyPath | None = None, **flags: Unpack[f.Init]) -> Report:
        """Write a starter entry. No file is overwritten."""
        from harness.render.submission import starter_report
        from harness.submission.prepare import init

        return starter_report(*init(self._engine, definition, folder, flags))

    @_in_turn
    def pack(self, solution: Named = ".", **flags: Unpack[f.Pack]) -> Report:
        """Write a solution as the official JSON. Nothing is run."""
        from harness.render.submission import pack_report
        from harness.submission.prepare import pack

        return pack_report(*pack(self._engine, solution, flags))

    @_in_turn
    def submit(self, *solutions: Named, **flags: Unpack[f.Submit]) -> Report:
        """Check the contest's rules, evaluate, commit and tag. A failure leaves the repository alone."""
        from harness.render.submission import submission_report
        from harness.submission.submit import submit

        return submission_report(submit(self._engine, solutions, flags))

    @_in_turn
    def leaderboard(self, *solutions: Named, **flags: Unpack[f.Leaderboard]) -> TableReport:
        """Rank the stored results, and the dataset's own traces, by the contest's formula."""
        from harness.leaderboard.use import ranked
        from harness.render.leaderboard import report

        with ranked(self._engine, solutions, flags) as ranking:
            top = flags.get("top") or 25
            if html := flags.get("html"):
                from harness.render.page import write_page  # Jinja is slow to import

                write_page(html, ranking, top, sources=flags.get("sources", False))
            return report(ranking, top, None)

    @_in_turn
    def compare(self, a: AnyPath, b: AnyPath | None = None, **flags: Unpack[f.Scope]) -> TableReport:
        """Two solutions' stored results, workload by workload; `a` alone, against its version before."""
        from harness.leaderboard.use import compared
        from harness.render.comparison import report

        return report(*compared(self._engine, a, b, flags))

    @_in_turn
    def regress(self, old: AnyPath, new: AnyPath, *solutions: Named, **flags: Unpack[f.Regress]) -> Report:
        """Run what changed between two revisions of a dataset, and say what moved."""
        from harness.regression.use import regress
        from harness.render.regress import report, report_files

        with report_files(flags.get("markdown"), flags.get("junit")) as write:
            write(regression := regress(self._engine, old, new, solutions, flags))
        return report(regression, flags.get("verbose", False))

    @_in_turn
    def pull_dataset(self, **flags: Unpack[f.Selection]) -> Report:
        """Download a hub dataset ahead of time, for use offline."""
        from harness.evaluation.survey import pull
        from harness.render.dataset_listing import pull_report

        return pull_report(*pull(self._engine, flags))

    @_in_turn
    def list_dataset(self, **flags: Unpack[f.Selection]) -> Report:
        """Definitions, signatures and sizes; with a selection, its workloads too."""
        from harness.evaluation.survey import listing
        from harness.render.dataset_listing import listing_report

        return listing_report(*listing(self._engine, flags))

    @_in_turn
    def add_to_dataset(self, folder: AnyPath, **flags: Unpack[f.Add]) -> Report:
        """Keep an operator, given as a reference, inputs and axes, as official files. This runs it."""
        from harness.evaluation.any_operator import add
        from harness.render.dataset_added import report

        return report(add(self._engine, folder, flags))

    @_in_turn
    def describe_definition(self, definition: str | None = None, *, dataset: AnyPath | None = None) -> Report:
        """All that is needed to write an entry: signature, sizes, tolerances, rules and the reference."""
        from harness.evaluation import flags as f
        from harness.render.definition import report

        flags = f.checked(f.Describe, {"definition": definition, "dataset": dataset})
        opened = self._engine.dataset(flags)
        return report(opened, opened.definition(flags["definition"]))

    @_in_turn
    def check_dataset(self, **flags: Unpack[f.Check]) -> Report:
        """Every fault in one pass. Without `run`, none of the dataset's code is executed."""
        from harness.evaluation.survey import check
        from harness.render.dataset_faults import report

        return report(*check(self._engine, flags), flags.get("strict", False), flags.get("verbose", False))

    @_in_turn
    def diff_datasets(self, old: AnyPath, new: AnyPath, **flags: Unpack[f.Diff]) -> Report:
        """What changed between two revisions, and which of it matters. Either may be a lock file."""
        from harness.regression.use import compare_revisions
        from harness.render.dataset_diff import report

        found = compare_revisions(old, new, flags)
        return report(found, flags.get("exit_code", False), flags.get("verbose", False))

    @_in_turn
    def lock_dataset(self, *solutions: Named, **flags: Unpack[f.Lock]) -> Report:
        """Record a revision in a small file that `regress` takes as `old`."""
        from harness.regression.use import lock
        from harness.render.regress import lock_report

        return lock_report(*lock(self._engine, solutions, flags))

    @_in_turn
    def import_traces(self, *paths: AnyPath) -> Report:
        """Store the results in official trace files, folders of them or datasets. Each goes in once."""
        from harness.render.storage import import_report
        from harness.store.traces import import_paths

        return import_report(import_paths(paths))

    @_in_turn
    def export_traces(self, out: AnyPath | TextIO, **flags: Unpack[f.Export]) -> Report:
        """Write stored results as official traces, to a new file or to a stream."""
        from harness.evaluation import flags as f
        from harness.render.storage import export_report
        from harness.store.traces import export_to

        return export_report(*export_to(out, **f.checked(f.Export, flags)))

    @_in_turn
    def show_cache(self) -> Report:
        """Where the caches are, and how large."""
        from harness.render.storage import cache_report

        return cache_report()

    @_in_turn
    def clear_cache(self, *parts: str) -> Report:
        """Delete these caches, or all of them. Stored results are never touched."""
        from harness.render.storage import cleared_report
        from harness.store import caches

        return cleared_report(caches.clear(parts))


def evaluate(*solutions: Named, **flags: Any) -> EvaluationReport:
    """`Bench.evaluate` on a Bench of its own. It takes the keywords of both."""
    own = {name: flags.pop(name) for name in ("device", "devices", "ray", "on_progress") if name in flags}
    with Bench(**own) as bench:
        return bench.evaluate(*solutions, **flags)
