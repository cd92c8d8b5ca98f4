"""The store's traces and the caches."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from harness import home
from harness.formats.text import counted, size
from harness.model.problem import Problem
from harness.render.report import Report
from harness.store import caches
from harness.store.traces import Imported


def import_report(imported: Imported) -> Report:
    problems = imported.problems
    unread = f"; {len(problems)} could not be read" if problems else ""
    line = f"Imported {counted(imported.added, 'result')}; {imported.known} already in the store{unread}."
    return Report(lambda: [line], dict, 2 if problems else 0, remarks=[f"error: {p}" for p in problems[:10]])


def export_report(count: int, problems: Sequence[Problem]) -> Report:
    return Report(list, dict, skipped=problems, remarks=[f"Exported {counted(count, 'result')}."])


def cache_report() -> Report:
    folder, cap = str(home.cache_folder()), caches.cap_bytes()
    usages = {part: caches.usage(part) for part in caches.PARTS}
    limits = {"references": f" of at most {size(cap)} ($HARNESS_CACHE_GB)"}
    lines = [
        f"  {part:<11} {counted(usage.files, 'file')}, {size(usage.bytes)}{limits.get(part, '')}"
        for part, usage in usages.items()
    ]
    document = {"folder": folder, "reference_cap_bytes": cap} | {p: asdict(u) for p, u in usages.items()}
    return Report(lambda: [folder, *lines], lambda: document)


def cleared_report(freed: Mapping[str, int]) -> Report:
    return Report(lambda: [f"Cleared {part}: {size(count)}." for part, count in freed.items()], dict)
