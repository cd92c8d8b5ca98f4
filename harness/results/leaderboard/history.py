"""The store's results and a dataset's own traces, read as one."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from harness.dataset.load import Dataset
from harness.formats.flashinfer.trace import Trace
from harness.results.store import Store
from harness.results.store.convert import context_of, figures_of, identity_of, result_of
from harness.results.store.records import StoredResult, StoredSolution, StoredWorkload
from harness.schema.errors import InputError
from harness.schema.problem import Problem
from harness.schema.result import Result
from harness.schema.solution import Solution


class History:
    """The dataset's traces have negative ids, and are never written to the store."""

    def __init__(self, store: Store, dataset: Dataset) -> None:
        self._store, self._traces = store, _available_traces(dataset)
        self._dataset = dataset
        self.snapshot = snapshot = store.snapshot()
        solutions: dict[StoredSolution, int] = {}
        workloads: dict[StoredWorkload, int] = {}
        contexts: dict[str, int] = {}
        for index, trace in enumerate(self._traces):
            assert trace.evaluation is not None
            number = ~index
            version, stored = identity_of(trace)
            context = contexts.setdefault(trace.evaluation.environment.model_dump_json(), number)
            if context == number:
                snapshot.contexts[number] = context_of(trace, dataset.label)
            keys = (
                number,
                solutions.setdefault(version, number),
                workloads.setdefault(stored, number),
                context,
            )
            snapshot.measurements.append(StoredResult(*keys, **figures_of(trace)))
        snapshot.solutions.update((number, version) for version, number in solutions.items())
        snapshot.workloads.update((number, stored) for stored, number in workloads.items())

    @property
    def problems(self) -> list[Problem]:
        """What could not be read so far, in the dataset and in the store."""
        return [*self._dataset.problems, *self._store.problems]

    def result(self, result_id: int) -> Result | None:
        record = self._traces[~result_id] if result_id < 0 else self._store.details(result_id)
        return result_of(record) if isinstance(record, Trace) else record

    def solution(self, solution_id: int) -> Solution | None:
        return None if solution_id < 0 else self._store.solution(solution_id)


def _available_traces(dataset: Dataset) -> list[Trace]:
    """Stored results can be ranked even if the hub's traces cannot be fetched."""
    try:
        return dataset.traces()
    except InputError as error:
        dataset.problems.append(
            Problem("record", f"its traces: {error.cause}", error.remedy, path=error.path)
        )
        return []


@contextmanager
def open_history(dataset: Dataset) -> Iterator[History]:
    collecting = gc.isenabled()
    gc.disable()  # the rows hold no cycles, and the collector would walk them again and again
    try:
        with Store.open(create=False) as store:
            yield History(store, dataset)
    finally:
        if collecting:
            gc.enable()
