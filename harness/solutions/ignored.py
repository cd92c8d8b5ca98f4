"""An entry as it may be sent: without the files that git ignores."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from harness.schema.errors import InputError
from harness.schema.solution import Solution
from harness.solutions import syntax
from harness.solutions.entry import Entry

IGNORED = "git ignores it"

_QUOTED_NAME = re.compile(r"""([\w.+-]+)["'>]""")  # the end of a string or of an #include
_LINKED = (".cu", ".cpp", ".cc", ".cxx", ".c")


def without_ignored(entry: Entry) -> Entry:
    """Raises if it needs one of them."""
    if not entry.ignored:
        return entry
    solution = entry.solution
    if needed := sorted(_needed(solution, entry.ignored)):
        raise ignored_error(*map(entry.place, needed))
    gone = {entry.place(name) for name in entry.ignored}
    sources = [source for source in solution.sources if source.path not in entry.ignored]
    return replace(
        entry,
        solution=solution.model_copy(update={"sources": sources}),
        files=tuple(file for file in entry.files if file not in gone),
        left_out=(*entry.left_out, *((name, IGNORED) for name in sorted(entry.ignored))),
    )


def ignored_error(file: Path | str, *others: Path | str) -> InputError:
    cause = "the entry needs this file, but git ignores it, so it may be private"
    cause += f" (and so {', '.join(map(str, others))})" if others else ""
    remedy = "To send it, run `git add --force` on it or take it out of .gitignore. Otherwise do without it."
    return InputError(cause, path=file, remedy=remedy)


def _needed(solution: Solution, ignored: set[str]) -> Iterator[str]:
    """Those that are built, or that another source includes, names, or imports outside a `try`."""
    kept = {path: text for path, text in solution.contents.items() if path not in ignored}
    imports = [(path, i) for path, text in kept.items() for i in syntax.imports(text) if not i.guarded]
    imported = {solution.entry_file, "__init__.py", *(file for path, i in imports for file in i.files(path))}
    modules = {part for _, found in imports if not found.level for part in found.module.split(".")}
    named = {name for text in kept.values() for name in _QUOTED_NAME.findall(text)}
    is_native = solution.spec.language in ("cpp", "cuda")
    for name in ignored:
        path = PurePosixPath(name)
        is_module = path.suffix == ".py" and path.stem in modules  # found through sys.path
        if name in imported or is_module or path.name in named or (is_native and path.suffix in _LINKED):
            yield name
