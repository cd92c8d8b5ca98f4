"""Two revisions compared, for `dataset diff`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, get_args

from harness.dataset.revisions.diff import DefinitionDiff, Diff, DiffStatus
from harness.dataset.revisions.matching import Match
from harness.files.text import axes_text, counted
from harness.render.datasets import revisions_json, wrapped
from harness.render.report import Report

SCREEN_LINES = 24
_CODE_LINES = 4


def report(diff: Diff, exit_code: bool, verbose: bool) -> Report:
    status = 1 if exit_code and diff.can_alter_verdicts else 3 if diff.unread else 0
    return Report(lambda: diff_lines(diff, verbose), lambda: diff_json(diff), status, diff.problems)


def diff_json(diff: Diff) -> dict[str, Any]:
    statuses = Counter(part.status for part in diff.definitions)
    return {
        **revisions_json(diff),
        "definitions": [_part_json(part) for part in diff.definitions],
        "solutions": diff.solutions,
        "summary": {
            "can_alter_verdicts": diff.can_alter_verdicts,
            "affected_workloads": sum(len(part.affected) for part in diff.definitions),
            "unread_workloads": diff.unread,
            **{status: statuses[status] for status in get_args(DiffStatus)},
        },
    }


def diff_lines(diff: Diff, verbose: bool) -> list[str]:
    """Unless `verbose`, detail is dropped until it fits a screen."""
    head = [f"old: {diff.old.label}", f"new: {diff.new.label}"]
    tail = ["", *_unchanged(diff), *_conclusion(diff)]
    body = list(_body(diff, verbose, brief=False))
    room = SCREEN_LINES - len(head) - len(tail) - 1
    if not verbose and len(body) > room + 1:
        body = list(_body(diff, verbose, brief=True))
        hidden = f"... and {len(body) - room} more lines. " if len(body) > room else ""
        body = [*body[:room], f"{hidden}--verbose shows everything."]
    return [*head, *body, *tail]


def _body(diff: Diff, verbose: bool, brief: bool) -> Iterator[str]:
    material = [part for part in diff.definitions if part.status in ("added", "removed", "changed")]
    if material:
        yield from ("", "Can alter a verdict:")
    for part in material:
        if part.status != "changed":
            yield f"  {part.name}: {part.status}, with {counted(len(part.matches), 'workload')}"
        elif brief:
            yield f"  {part.name}: {', '.join(dict.fromkeys(c.kind for c in part.changes if not c.cosmetic))}"
        else:
            yield f"  {part.name}"
            yield from _details(part, verbose)
    cosmetic = [(part, [c.message for c in part.changes if c.cosmetic]) for part in diff.definitions]
    if any(messages for _, messages in cosmetic):
        yield from ("", "Cosmetic:")
        yield from (f"  {part.name}: {'; '.join(messages)}" for part, messages in cosmetic if messages)
    if diff.solutions:
        yield ""
        yield from wrapped("Solutions: ", [f"{name} {status}" for name, status in diff.solutions.items()])


def _details(part: DefinitionDiff, verbose: bool) -> Iterator[str]:
    for change in part.changes:
        if not change.cosmetic:
            yield f"    {change.message}"
            shown = change.lines if verbose else change.lines[:_CODE_LINES]
            yield from (
                f"      {line if verbose or len(line) <= 104 else line[:101] + '...'}" for line in shown
            )
            if len(shown) < len(change.lines):
                yield f"      ... and {counted(len(change.lines) - len(shown), 'more line')}"
    for match in part.matches if verbose else ():
        if not match.same_content:
            was = f" (was {match.old.uuid})" if match.old and match.status == "replaced" else ""
            sizes = axes_text(match.entry.axes)
            yield f"      {match.status} {match.entry.uuid}{was}: {'; '.join(match.changes) or sizes}"


def _unchanged(diff: Diff) -> Iterator[str]:
    """A whole track by its name; otherwise its definitions."""
    tracks: dict[str, list[DefinitionDiff]] = defaultdict(list)
    for part in diff.definitions:
        tracks[part.op_type].append(part)
    items = []
    for track, parts in tracks.items():
        same = [part for part in parts if part.status == "unchanged"]
        workloads = counted(sum(len(part.matches) for part in same), "workload")
        if len(same) == len(parts):
            items.append(f"the {track} track ({counted(len(same), 'definition')}, {workloads})")
        elif len(same) > 2:
            items.append(f"{len(same)} of {len(parts)} {track} definitions ({workloads})")
        else:
            items += [f"{part.name} ({counted(len(part.matches), 'workload')})" for part in same]
    lines = list(wrapped("Unchanged: ", items)) if items else []
    if len(lines) > 4:
        lines = [f"Unchanged: {sum(part.status == 'unchanged' for part in diff.definitions)} definitions"]
    yield from lines


def _conclusion(diff: Diff) -> Iterator[str]:
    if diff.unread:
        yield (
            f"Not compared: the tensors of {counted(diff.unread, 'workload')}, which cannot be read. "
            "`harness dataset check` says why."
        )
    if diff.can_alter_verdicts:
        affected = sum(len(part.affected) for part in diff.definitions)
        yield f"{counted(affected, 'workload')} affected. `harness regress OLD NEW` runs them."
    else:
        complete = not (diff.unread or diff.problems)
        yield f"Nothing that can alter a verdict has changed{'' if complete else ' in what could be read'}."


def _part_json(part: DefinitionDiff) -> dict[str, Any]:
    return {
        "name": part.name,
        "op_type": part.op_type,
        "status": part.status,
        "old_workloads": len(part.old_entries),
        "new_workloads": len(part.new_entries),
        "changes": list(map(asdict, part.changes)),
        "workloads": [_match_json(match) for match in part.matches if match.status != "same" or match.unread],
    }


def _match_json(match: Match) -> dict[str, Any]:
    return {
        "status": match.status,
        "old": match.old and match.old.uuid,
        "new": match.new and match.new.uuid,
        "axes": match.entry.axes,
        "changes": match.changes,
        "unread": match.unread,
    }
