"""What an update broke: behaviour compared where a workload, its definition or a solution changed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Self

from harness.dataset.revisions.diff import DefinitionDiff, Diff
from harness.dataset.revisions.matching import Match
from harness.dataset.revisions.observation import Explained, Observation, OutputProfile, SolutionRun
from harness.dataset.revisions.snapshot import WorkloadEntry
from harness.results.counting import LEAST_ACROSS_RUNS, tied

_ROW_FACTOR = 10  # one token has fewer values to average its rounding over
_OTHER_DATA = 0.5  # other inputs always move the outputs, so only a change of scale is news
_SPREADS = 2  # a run's noise, in interquartile ranges; more than a ranking allows, since this fails a build
Effect = Literal["regression", "fixed", "note", "unjudged"]


@dataclass(frozen=True)
class Event:
    kind: str
    effect: Effect
    message: str
    solution: str | None = None
    redacted: str | None = None  # for others to read, where the message may quote source

    @classmethod
    def of(
        cls, kind: str, effect: Effect, run: Explained, form: str = "{}", solution: str | None = None
    ) -> Self:
        return cls(kind, effect, form.format(run.whole_cause), solution, form.format(run.cause))

    @property
    def public_message(self) -> str:
        return self.message if self.redacted is None else self.redacted


@dataclass
class Touched:
    """One workload that the update touched."""

    match: Match
    events: list[Event]


@dataclass
class DefinitionReport:
    part: DefinitionDiff
    cases: list[Touched]
    reference: str | None = None  # how it fares now against before, in a sentence


@dataclass
class Regression:
    diff: Diff
    definitions: list[DefinitionReport] = field(default_factory=list)

    def count(self, effect: Effect) -> int:
        cases = [case for report in self.definitions for case in report.cases]
        return sum(event.effect == effect for case in cases for event in case.events)

    @property
    def exit_status(self) -> int:
        if self.count("regression"):
            return 1
        return 3 if self.count("unjudged") or self.diff.problems or self.diff.unread else 0


def compare(diff: Diff, matches: list[Match], tolerance: float) -> Regression:
    """`matches` are those that were run; their entries carry the observations."""
    regression = Regression(diff)
    for part in diff.definitions:
        own = [match for match in matches if match.entry.definition == part.name]
        affected = set(map(id, part.affected))
        cases = [
            Touched(match, list(_events(match, tolerance, id(match) in affected or match.reads_outside)))
            for match in own
        ]
        regression.definitions.append(DefinitionReport(part, cases, _headline(own)))
    return regression


def _headline(matches: list[Match]) -> str | None:
    before, after = _state([match.old for match in matches]), _state([match.new for match in matches])
    if after is None:
        return None
    if before is None or before[0] == after[0]:
        return f"the reference is {'still ' if before else ''}{after[0]} (on {after[1]} workloads)"
    return f"the reference went from {before[0]} to {after[0]} (on {before[1]} and {after[1]} workloads)"


def _state(entries: list[WorkloadEntry | None]) -> tuple[str, str] | None:
    """The commonest way in which the reference is invalid, or else "valid"; and on how many workloads."""
    judged = [
        entry.observed for entry in entries if entry and entry.observed and entry.observed.verdict != "error"
    ]
    if not judged:
        return None
    states = Counter(_word(observation) for observation in judged if observation.verdict == "invalid")
    states = states or Counter(valid=len(judged))
    word, count = states.most_common(1)[0]
    return word, f"{count} of {len(judged)}"


def _word(observation: Observation) -> str:
    return "diverging" if "reference-diverges" in observation.codes else "invalid"


def _events(match: Match, tolerance: float, is_affected: bool) -> Iterator[Event]:
    """Where only a solution changed, the reference matters only if it cannot judge."""
    old, new = (entry.observed if entry else None for entry in (match.old, match.new))
    if new is None:
        return
    if new.verdict == "error":
        yield Event.of("not-judged", "unjudged", new, "could not be run: {}")
        return
    if is_affected and match.old and match.status != "replaced" and (old is None or old.verdict == "error"):
        why = old or Explained(cause="the lock file holds no run of it")
        yield Event.of("not-compared", "unjudged", why, "there is nothing to compare with: {}")
    if old and old.verdict == "error":
        old = None
    if is_affected or new.verdict == "invalid":
        yield from _reference_events(match, old, new, tolerance)
    if new.verdict == "pass":
        for name, run in new.solutions.items():
            yield from _solution_events(match, name, old.solutions.get(name) if old else None, run)


def _reference_events(
    match: Match, old: Observation | None, new: Observation, tolerance: float
) -> Iterator[Event]:
    if new.verdict == "invalid":
        if old and old.verdict == "invalid":
            yield Event.of("still-invalid", "note", new)
        else:
            yield Event.of("became-invalid" if old else "new-invalid", "regression", new)
    elif old and old.verdict == "invalid":
        yield Event.of("became-valid", "fixed", old, "before: {}")
    elif old:
        for code, warning in new.warnings.items():
            if code not in old.warnings:
                yield Event("new-warning", "note", f"[{code}] {warning}".strip())
        moves = [] if old.random or new.random else list(_moves(match, old, new, tolerance))
        drawn_apart = old.generator and new.generator and old.generator != new.generator
        if drawn_apart and any(event.effect == "regression" for event in moves):
            message = f"the random inputs were drawn with {old.generator}, and now with {new.generator}"
            moves = [Event("not-compared", "unjudged", message)]
        yield from moves


def _moves(match: Match, old: Observation, new: Observation, tolerance: float) -> Iterator[Event]:
    if len(old.outputs) != len(new.outputs):
        message = f"the number of outputs went from {len(old.outputs)} to {len(new.outputs)}"
        yield Event("outputs-moved", "regression", message)
    # By position, as the judge takes them, so that a renamed output is still compared.
    for before, (name, after) in zip(old.outputs.values(), new.outputs.items(), strict=False):
        yield from _output_events(match, name, before, after, tolerance)


def _output_events(
    match: Match, name: str, old: OutputProfile, new: OutputProfile, tolerance: float
) -> Iterator[Event]:
    if match.status == "replaced":
        before, after = (profile.condensed(1).std for profile in (old, new))
        if before and after and _distance(before, after) > _OTHER_DATA:
            yield Event("scale-moved", "note", f'"{name}" has std {after[0]:.3g}, and had {before[0]:.3g}')
        return
    if old.rows != new.rows:
        yield Event("outputs-moved", "regression", f'"{name}" had {old.rows} rows and has {new.rows}')
        return
    shift = _distance(old.sketch, new.sketch)
    if shift > tolerance:
        yield Event("outputs-moved", "regression", f'"{name}" moved by about {_percent(shift)} of its norm')
    elif shift > 0:
        yield Event("outputs-rounded", "note", f'"{name}" moved by about {_percent(shift)} of its norm')

    runs = min(len(old.std), len(new.std))
    before, after = old.condensed(runs).std, new.condensed(runs).std
    shifts = [_distance([a], [b]) for a, b in zip(before, after, strict=True)]
    if moved := [index for index, shift in enumerate(shifts) if shift > _ROW_FACTOR * tolerance]:
        worst = max(moved, key=shifts.__getitem__)
        first, begin, end = (new.rows * index // runs for index in (moved[0], worst, worst + 1))
        where = f"token {begin}" if end - begin <= 1 else f"tokens {begin}..{end - 1}"
        message = f'the std of "{name}" moved from token {first}; most at {where}'
        yield Event("statistics-moved", "regression", f"{message}, {before[worst]:.4g} -> {after[worst]:.4g}")


def _distance(old: list[float], new: list[float]) -> float:
    """Relative L2. Non-finite values must be the same on both sides."""
    if len(old) != len(new):
        return math.inf
    finite = []
    for a, b in zip(old, new, strict=True):
        if math.isfinite(a) and math.isfinite(b):
            finite.append((a, b))
        elif repr(a) != repr(b):
            return math.inf
    norm = max(math.hypot(*(pair[side] for pair in finite)) for side in (0, 1))
    return math.hypot(*(a - b for a, b in finite)) / norm if norm else 0.0


def _percent(share: float) -> str:
    return "all" if math.isinf(share) else f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _solution_events(match: Match, name: str, old: SolutionRun | None, new: SolutionRun) -> Iterator[Event]:
    was = old.verdict if old else None
    edited = " (the solution has changed)" if old and old.digest != new.digest else ""
    if new.verdict in ("error", "invalid"):
        yield Event.of("not-judged", "unjudged", new, "could not be run: {}", name)
    elif new.verdict == "fail" and was == "fail":
        yield Event.of("still-fails", "note", new, "{}" + edited, name)
    elif new.verdict == "fail":
        yield Event.of("now-fails" if was == "pass" else "fails", "regression", new, "{}" + edited, name)
    elif old and was == "fail":
        yield Event.of("now-passes", "fixed", old, "before: {}" + edited, name)
    elif old and match.old and match.old.axes == match.entry.axes and (ratio := time_ratio(old, new)):
        # A wall clock is too rough to fail a build on, and other data may take another time.
        counts = ratio > 1 and new.timer in ("cupti", "cuda-events") and match.status != "replaced"
        message = f"{old.latency_ms:.4g} ms -> {new.latency_ms:.4g} ms ({ratio:.2f}x, {new.timer}){edited}"
        yield Event("slower" if ratio > 1 else "faster", "regression" if counts else "note", message, name)


def time_ratio(old: SolutionRun, new: SolutionRun) -> float | None:
    """New time over old, if the two can be compared and differ by more than the noise."""
    if (old.timer, old.hardware) != (new.timer, new.hardware) or not (old.latency_ms and new.latency_ms):
        return None
    old_noise, new_noise = (_SPREADS * (run.spread_ms or 0) for run in (old, new))
    least = LEAST_ACROSS_RUNS.get(new.timer or "", max(LEAST_ACROSS_RUNS.values()))
    same = tied(old.latency_ms, old_noise, new.latency_ms, new_noise, least)
    return None if same else new.latency_ms / old.latency_ms
