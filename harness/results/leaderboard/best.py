"""What a fresh result has to beat."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from harness.dataset.load import Dataset
from harness.results.leaderboard.history import open_history
from harness.results.leaderboard.ranking import rank
from harness.schema.errors import InputError
from harness.schema.result import Result


def best_so_far(dataset: Dataset, timed: Sequence[Result]) -> tuple[str, float] | None:
    """The fastest other version that fails nowhere, and its mean time on these results' workloads."""
    first, uuids = timed[0], {result.workload for result in timed}
    times = []
    with suppress(InputError, OSError), open_history(dataset) as history:
        for board in rank(history.snapshot, dataset, definitions=[first.definition]).boards:
            places = {place for place, workload in enumerate(board.workloads) if workload.uuid in uuids}
            if board.testbed == ("measured", first.environment.hardware, first.timer) and len(places) == len(
                uuids
            ):
                sound = (
                    row
                    for row in board.rows
                    if not (row.failures or row.custom or row.outdated) and row.times.keys() >= places
                )
                others = (row for row in sound if row.digest != first.digests.solution)
                times += [(row.label, fmean(row.times[place] for place in places)) for row in others]
    return min(times, key=lambda pair: pair[1], default=None)
