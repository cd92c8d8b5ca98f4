"""The store's results and a dataset's own traces, read as one."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.dataset.load import Dataset
from harness.formats.result import Result
from harness.formats.solution import Solution
from harness.formats.trace import Trace
from harness.store import Store
from harness.store.convert import result_of
from harness.store.records import Snapshot


class History:
    """The dataset's traces have negative ids, and are never written to the store."""

    def __init__(self, stored: Store, traces: Store) -> None:
        self._stored, self._traces = stored, traces
        ours, theirs = stored.snapshot(), traces.snapshot()
        negated = [
            m._replace(id=-m.id, solution=-m.solution, workload=-m.workload, context=-m.context)
            for m in theirs.measurements
        ]
        self.snapshot = Snapshot(
            ours.solutions | {-number: value for number, value in theirs.solutions.items()},
            ours.workloads | {-number: value for number, value in theirs.workloads.items()},
            ours.contexts | {-number: value for number, value in theirs.contexts.items()},
            negated + ours.measurements,
        )

    def result(self, result_id: int) -> Result:
        record = (self._traces if result_id < 0 else self._stored).details(abs(result_id))
        return result_of(record) if isinstance(record, Trace) else record

    def solution(self, solution_id: int) -> Solution | None:
        return None if solution_id < 0 else self._stored.solution(solution_id)


@contextmanager
def open_history(dataset: Dataset) -> Iterator[History]:
    with Store.open(create=False) as stored, Store.in_memory() as traces:
        with traces.batch():
            for trace in dataset.traces():
                traces.add_trace(trace, dataset.label)
        yield History(stored, traces)
