"""`harness cache show`."""

from dataclasses import asdict

from harness.commands.base import Command
from harness.engine.engine import Engine
from harness.files import caches, home
from harness.files.text import counted, size
from harness.render.report import Report


class ShowCache(Command):
    """Show where the caches are, and how large."""

    also = ("json",)

    def execute(self, engine: Engine) -> Report:
        folder, cap = str(home.cache_folder()), caches.cap_bytes()
        usages = {part: caches.usage(part) for part in caches.PARTS}
        limits = {"references": f" of at most {size(cap)} ($HARNESS_CACHE_GB)"}
        lines = [
            f"  {part:<11} {counted(usage.files, 'file')}, {size(usage.bytes)}{limits.get(part, '')}"
            for part, usage in usages.items()
        ]
        document = {"folder": folder, "reference_cap_bytes": cap} | {p: asdict(u) for p, u in usages.items()}
        return Report(lambda: [folder, *lines], lambda: document)


COMMAND = ShowCache
