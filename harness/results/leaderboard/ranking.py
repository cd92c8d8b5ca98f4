"""Scores, ranks and ties, per definition and per track."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from statistics import fmean, geometric_mean, median

from harness.dataset.load import Dataset
from harness.files.text import counted
from harness.results.counting import noise, tied
from harness.results.leaderboard.rows import gather
from harness.results.leaderboard.standings import (
    Board,
    Denominator,
    Leaderboard,
    Row,
    Testbed,
    TrackBoard,
    TrackRow,
    Unmeasured,
)
from harness.results.scoring import kernel_score, scores_zero, track_score
from harness.results.store.records import Snapshot, StoredResult
from harness.schema.contest import TRACKS
from harness.schema.solution import Solution

_ORDER = {"complete": 0, "partial": 1, "custom": 2, "failed": 3, "stale": 4}


def rank(
    snapshot: Snapshot,
    dataset: Dataset,
    *,
    definitions: Sequence[str] = (),
    baselines: Sequence[Solution] = (),
    expected: Sequence[Solution] = (),
) -> Leaderboard:
    """`expected` solutions are listed as unmeasured if they have no results, as the dataset's own are."""
    names = [name for name in dataset.definitions if not definitions or name in definitions]
    by_definition: dict[str, list[StoredResult]] = defaultdict(list)
    for m in snapshot.measurements:
        by_definition[snapshot.solutions[m.solution].definition].append(m)
    boards = []
    for name in filter(by_definition.__contains__, names):
        testbeds = gather(dataset.definitions[name], by_definition[name], snapshot, dataset)
        baseline = next((solution for solution in baselines if solution.definition == name), None)
        boards += [_board(name, testbed, rows, dataset, baseline) for testbed, rows in testbeds.items()]
    boards.sort(key=lambda board: _testbed_order(board.testbed))
    foreign = [m for name, group in by_definition.items() if name not in dataset.definitions for m in group]
    notes = []
    if foreign and not definitions:
        places = sorted({str(snapshot.contexts[number].dataset) for number in {m.context for m in foreign}})
        notes.append(
            f"Left out: {counted(len(foreign), 'result')} for definitions that this dataset lacks, "
            f"from {', '.join(places[:3])}{' and more' * (len(places) > 3)}. Choose a dataset with --dataset."
        )
    # A kernel that was not asked for would look as if nobody had entered it.
    tracks = [t for t in _tracks(boards) if not definitions or t.denominators.keys() <= set(definitions)]
    solutions = [s for s in (*dataset.solutions.values(), *expected) if s.definition in names]
    return Leaderboard(dataset.label, dataset.revision, boards, tracks, _unmeasured(solutions, boards), notes)


def _testbed_order(testbed: Testbed) -> tuple[bool, bool, str, str]:
    return testbed.timer == "wall-clock", testbed.origin == "imported", testbed.hardware, testbed.timer or ""


def _board(
    name: str, testbed: Testbed, rows: list[Row], dataset: Dataset, baseline: Solution | None
) -> Board:
    workloads = dataset.workloads[name]
    for row in rows:
        _judge(row, len(workloads))
    contest_baseline = dataset.baseline(name)
    needed = set().union(*(row.times for row in rows if not row.failures))
    choices = _denominators(rows, baseline, contest_baseline)
    denominator = next(choice for choice in choices if needed <= choice.latency_ms.keys())
    notes = []
    if needed and (wanted := baseline or contest_baseline) and denominator.name != wanted.name:
        notes.append(
            f"The baseline {wanted.name} lacks times for these workloads here; --evaluate takes them."
        )
    for row in rows:
        _score(row, denominator)
    rows.sort(key=lambda row: (_ORDER[row.status], -(row.score or 0), -row.covered, -row.newest, row.name))
    _assign_ranks([row for row in rows if row.status == "complete"])
    return Board(dataset.definitions[name], workloads, testbed, denominator, rows, notes)


def _judge(row: Row, workload_count: int) -> None:
    verdicts: Counter[str] = Counter()
    statuses: Counter[str | None] = Counter()
    for (verdict, official), count in Counter(
        map(attrgetter("verdict", "official"), row.cells.values())
    ).items():
        verdicts[verdict] += count
        if verdict in ("pass", "fail"):
            statuses[official] += count
    for position, cell in row.cells.items():
        if scores_zero(cell):
            row.failures.append(position)
        elif cell.latency_ms and cell.verdict == "pass":
            row.times[position] = cell.latency_ms
    row.failures.sort()
    row.passed = statuses.total() - len(row.failures)
    row.verdict = next(
        (verdict for verdict in ("fail", "pass", "error", "invalid") if verdicts[verdict]), None
    )
    if not row.strict and row.verdict == "pass":
        row.verdict = None
    refusals = (status for status, _ in statuses.most_common() if status not in ("PASSED", None))
    row.official = next(refusals, "PASSED" if set(statuses) == {"PASSED"} else None)
    timed = len(row.times)
    if row.custom:
        row.status = "custom"
        row.notes.append(f"not the contest's settings: {row.custom}")
    elif set(row.failures) - row.outdated.keys():
        row.status = "failed"
    elif row.stale or row.outdated:
        row.status = "stale"
    elif timed == workload_count:
        row.status = "complete"
    unjudged = {
        "invalid": verdicts["invalid"],
        "not judged for a fault of the environment": verdicts["error"],
        "passed with no time": row.passed - timed,
    }
    row.notes += [f"{counted(count, 'workload')} {what}" for what, count in unjudged.items() if count]


def _denominators(rows: list[Row], asked: Solution | None, contest: Solution | None) -> Iterator[Denominator]:
    """In order of preference. The last covers every workload that a sound row has a time for."""

    def rows_of(solution: Solution | None) -> list[Row]:
        identity = solution and (solution.name, solution.digest)
        return [r for r in newest if solution and (r.name, r.digest or solution.digest) == identity]

    newest = sorted(rows, key=lambda row: (bool(row.custom), -row.newest))
    official = rows_of(contest)
    ranked = any(row.status == "complete" for row in rows)  # no rank may rest on a stale time
    for row in (*rows_of(asked), *official, *(row for row in newest if row.was_baseline)):
        # The contest divides by its baseline's time whatever our own judge thinks of it.
        cells = {p: c for p, c in row.cells.items() if p not in row.outdated or not ranked}
        times = {p: c.latency_ms for p, c in cells.items() if c.latency_ms and c.official == "PASSED"}
        yield Denominator("contest-baseline" if row in official else "baseline", row, times)
    references: dict[int, list[float]] = defaultdict(list)
    for row in rows:
        for position, cell in row.cells.items():
            if cell.reference_latency_ms:
                references[position].append(cell.reference_latency_ms)
    if references:
        yield Denominator(
            "reference", None, {position: median(times) for position, times in references.items()}
        )
    fastest: dict[int, float] = {}
    for statuses in (
        ("partial", "stale", "custom"),
        ("complete",),
    ):  # only a ranked row may set a ranked score
        best: dict[int, float] = {}
        for row in rows:
            for position, time in row.times.items() if row.status in statuses and not row.failures else ():
                if time < best.get(position, float("inf")):
                    best[position] = time
        fastest |= best
    yield Denominator("fastest", None, fastest)


def _score(row: Row, denominator: Denominator) -> None:
    if row.failures:
        row.score = 0.0 if row.status == "failed" else None
        return
    if not (times := row.times):
        return
    speedups = [denominator.latency_ms[position] / time for position, time in times.items()]
    row.mean_latency_ms = fmean(times.values())
    if row.status != "complete":
        row.provisional_score = kernel_score(speedups)
        return
    row.score, row.geomean = kernel_score(speedups), geometric_mean(speedups)
    # A plain mean, with no gain from the number of workloads: a run's drift moves them all one way.
    row.noise = fmean([speedup * noise(row.cells[p]) for p, speedup in zip(times, speedups, strict=True)])


def _assign_ranks(rows: Sequence[Row | TrackRow]) -> None:
    """Best first. A row ties with the leader of its group if their intervals of score ± noise meet."""
    leader: Row | TrackRow | None = None
    for place, row in enumerate(rows, 1):
        if leader and tied(leader.score or 0, leader.noise or 0, row.score or 0, row.noise or 0):
            row.rank, row.tie, leader.tie = leader.rank, True, True
        else:
            row.rank, leader = place, row


def _tracks(boards: list[Board]) -> list[TrackBoard]:
    tracks = []
    for testbed in dict.fromkeys(board.testbed for board in boards):
        here = {board.definition.name: board for board in boards if board.testbed == testbed}
        for track, kernels in TRACKS.items():
            entrants: dict[str, dict[str, Row]] = defaultdict(dict)
            for name in filter(here.__contains__, kernels):
                for row in here[name].rows:  # best first
                    entrants[row.author or row.name].setdefault(name, row)
            rows = [_track_row(track, entrant, entered) for entrant, entered in entrants.items()]
            rows.sort(key=lambda row: (row.score is None, -(row.score or 0), row.entrant))
            _assign_ranks([row for row in rows if row.score])
            if any(row.score for row in rows):
                denominators = {name: here[name].denominator if name in here else None for name in kernels}
                tracks.append(TrackBoard(track, testbed, denominators, rows))
    return tracks


def _track_row(track: str, entrant: str, kernels: dict[str, Row]) -> TrackRow:
    scores = {name: row.score for name, row in kernels.items() if row.score is not None}
    if len(scores) < len(kernels):
        return TrackRow(entrant, kernels, None, None)
    noises = {name: row.noise or 0.0 for name, row in kernels.items()}
    return TrackRow(entrant, kernels, track_score(track, scores), track_score(track, noises))


def _unmeasured(solutions: list[Solution], boards: list[Board]) -> list[Unmeasured]:
    seen = {(row.name, board.definition.name, row.digest) for board in boards for row in board.rows}
    listed = dict.fromkeys(Unmeasured(s.name, s.definition, s.author, s.digest) for s in solutions)
    return [u for u in listed if not {(u.name, u.definition, u.digest), (u.name, u.definition, "")} & seen]
