"""Timing solutions in turns: again if the GPU was not steady, and on until a comparison is decided."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic, sleep

from harness.engine.candidate.requests import warmup_calls
from harness.engine.gpu import lease
from harness.engine.referee.judging import Judging
from harness.engine.referee.run import Run
from harness.judge import times
from harness.results.counting import least_in_turns
from harness.results.slowdown import slowdown
from harness.schema.measurement import Measurement, clocks_over
from harness.schema.result import Slowdown
from harness.schema.settings import Settings

_PATIENCE_S = 20.0  # for another program to leave the GPU
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.5  # most disturbances are brief
_TEARDOWN_S = 3.0  # another lane's process that is killed keeps the GPU a little longer
_RETRIES = 2  # for the clocks to settle. A kernel that draws all the power may move them every time
_ROUNDS_IN_BUDGET = 32  # further rounds have fewer calls, if so many would not fit otherwise
_FEWEST_CALLS = 3
_FEWEST_GATE_ROUNDS = 8  # whatever the budget, so that a slow kernel is decided too


@dataclass(eq=False)
class _Turn:
    """One run of timed calls."""

    entrant: Judging
    index: int  # of its case
    left_s: float = 0  # the entrant's allowance as it began
    beside_ours: bool = False  # another lane's call, which ends by its timeout and so is worth waiting for
    pause_s: float = _FIRST_PAUSE_S
    measurement: Measurement | None = None


@lease.alone()
def time_in_turns(run: Run, first_trial: int) -> None:
    """The trials in hand, with the job's settings. After the last, the comparisons with the baseline."""
    for entrant in run.comparisons if run.large else ():
        entrant.outputs = []
    deadline = monotonic() + (0 if run.pool.gpu_stays_busy else _PATIENCE_S)
    rounds = [(first_trial + index, index) for index in range(len(run.cases))]
    timed = _steadily(run.comparisons, rounds, run.job.settings, deadline)
    for entrant, measurements in timed.items():
        entrant.timed += measurements
    run.pool.gpu_stays_busy = _disturbed(*timed.values())
    trials = 1 if run.family.random else run.job.settings.trials
    asked = run.job.max_slowdown is not None or (run.job.budget_s is not None and run.pool.device.is_gpu)
    if asked and run.job.baseline and first_trial + len(run.cases) >= trials:
        _compare(run)


def _steadily(
    entrants: Sequence[Judging], rounds: Sequence[tuple[int, int]], settings: Settings, deadline: float
) -> dict[Judging, list[Measurement]]:
    """A round is its number and the index of its case. If the clocks move, all are timed again together."""
    allowances, retries = [entrant.proxy.left_s for entrant in entrants], _RETRIES
    while True:
        turns = [
            _Turn(entrant, index)
            for number, index in rounds
            for entrant in entrants[:: -1 if number % 2 else 1]  # drift favours none
        ]
        _take(turns, settings, deadline, overlapping=len(entrants) > 2 and entrants[0].proxy.device.is_gpu)
        timed: dict[Judging, list[Measurement]] = {entrant: [] for entrant in entrants}
        for turn in turns:
            timed[turn.entrant] += filter(None, [turn.measurement])
            if turn.measurement and turn.measurement.uses_other_streams:
                turn.entrant.check_streams(turn.index)
        clocks = clocks_over(itertools.chain(*timed.values()))
        if _disturbed(*timed.values()) or not (clocks and (clocks.moved or clocks.slowed_by) and retries):
            return timed
        retries -= 1  # at once, since a pause would let them move again
        for entrant, left_s in zip(entrants, allowances, strict=True):
            entrant.proxy.left_s = left_s


def _take(turns: Sequence[_Turn], settings: Settings, deadline: float, *, overlapping: bool) -> None:
    """Sets each one's `measurement`. Again while another program has the GPU, at no cost to the entrant.

    With `overlapping`, an entrant's process reads its times while the next one's calls run.
    """
    waiting = deque(turns)
    unread: _Turn | None = None
    while waiting or unread:
        ready = (t for t in waiting if not unread or (overlapping and t.entrant is not unread.entrant))
        calls = None
        if turn := next(ready, None):
            waiting.remove(turn)
            turn.left_s, turn.beside_ours = turn.entrant.proxy.left_s, lease.others_at_work()
            calls = turn.entrant.begin_timing(turn.index, settings)
        if read := unread:
            read.measurement = read.entrant.read_times()
        unread = turn if calls else None
        if turn and calls:
            turn.entrant.end_timing(calls)
        if read and read.measurement and read.measurement.disturbed:
            if read.beside_ours:
                deadline, read.pause_s = max(deadline, monotonic() + _TEARDOWN_S), _FIRST_PAUSE_S
            if monotonic() <= deadline:
                sleep(read.pause_s)
                read.pause_s, read.measurement = min(2 * read.pause_s, _LONGEST_PAUSE_S), None
                read.entrant.proxy.left_s = read.left_s
                waiting.appendleft(read)


def _compare(run: Run) -> None:
    """Sets each candidate's `slowdown`. The further rounds are judged, and count in no time or score."""
    job, (*candidates, baseline) = run.job, run.comparisons
    ratios: dict[Judging, list[float]] = {}
    for candidate in (c for c in candidates if _is_timed(c) and _is_timed(baseline)):
        if candidate.interpreted or baseline.interpreted:
            candidate.slowdown = Slowdown(outcome="interpreted", limit=job.max_slowdown)
        else:
            pairs = zip(candidate.timed, baseline.timed, strict=True)
            ratios[candidate] = [ours.median_ms / theirs.median_ms for ours, theirs in pairs]
    deadline = monotonic() + (job.budget_s or 0)
    for number in itertools.count(len(baseline.timed)):
        undecided = []
        for candidate in filter(_is_timed, ratios):
            least = least_in_turns(baseline.timed[0].timer, times.latency_ms(baseline.timed))
            candidate.slowdown = slowdown(ratios[candidate], least, job.max_slowdown)
            undecided += [candidate] if candidate.slowdown.outcome == "undecided" else []
        if not (undecided and _is_timed(baseline)):
            return
        entrants = [*undecided, baseline]
        settings, round_s = _further_round(run, entrants)
        owed = job.max_slowdown is not None and number < _FEWEST_GATE_ROUNDS
        if monotonic() + round_s > deadline and not owed:
            return
        allowances = [entrant.proxy.left_s for entrant in entrants]
        for entrant in entrants:  # the contest makes no such calls, so they cannot use up its time
            entrant.proxy.left_s = job.settings.timeout_s
        timed = _steadily(entrants, [(number, number % len(run.cases))], settings, deadline)
        for entrant, left_s in zip(entrants, allowances, strict=True):
            entrant.proxy.left_s = left_s
        if _disturbed(*timed.values()):
            return
        for candidate in undecided:
            pairs = zip(timed[candidate], timed[baseline], strict=False)  # none, if either has just failed
            ratios[candidate] += [ours.median_ms / theirs.median_ms for ours, theirs in pairs]


def _further_round(run: Run, entrants: Sequence[Judging]) -> tuple[Settings, float]:
    """Its settings, and about how many seconds it takes."""
    call_s = sum(times.wall_ms(entrant.timed) for entrant in entrants) / 1e3
    fitting = int((run.job.budget_s or 0) / _ROUNDS_IN_BUDGET / call_s)
    calls = max(min(fitting, run.job.settings.iterations), _FEWEST_CALLS)
    settings = run.job.settings.model_copy(update={"iterations": calls, "warmup": 0})
    return settings, call_s * (calls + warmup_calls(settings, run.pool.device))


def _is_timed(entrant: Judging) -> bool:
    return entrant.passing and not entrant.failure and bool(entrant.timed) and not _disturbed(entrant.timed)


def _disturbed(*timed: Sequence[Measurement]) -> bool:
    return any(measurement.disturbed for measurements in timed for measurement in measurements)
