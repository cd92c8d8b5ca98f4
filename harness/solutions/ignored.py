"""Which files git ignores, and an entry as it may be sent: without them."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from harness.files.git import answer, ask, git
from harness.files.scratch import scratch_folder
from harness.schema.errors import InputError
from harness.schema.solution import Solution
from harness.solutions import syntax
from harness.solutions.entry import Entry
from harness.solutions.pack import COMPILED_SUFFIXES

IGNORED = "git ignores it"

_QUOTED_NAME = re.compile(r"""([\w.+-]+)["'>]""")  # the end of a string or of an #include


def ignored_sources(entry: Entry) -> set[str]:
    """A file that the user named is meant, whatever git says."""
    if entry.source_folder is None:
        return set()
    named, files = entry.files[0], {Path(entry.place(name)): name for name in entry.solution.contents}
    return {files[file] for file in _ignored_files(named.parent, files.keys() - {named})}


def without_ignored(entry: Entry) -> Entry:
    """Raises if it needs one of them."""
    if not (ignored := ignored_sources(entry)):
        return entry
    solution = entry.solution
    if needed := sorted(_needed(solution, ignored)):
        raise ignored_error(*map(entry.place, needed))
    gone = {entry.place(name) for name in ignored}
    sources = [source for source in solution.sources if source.path not in ignored]
    return replace(
        entry,
        solution=solution.model_copy(update={"sources": sources}),
        files=tuple(file for file in entry.files if file not in gone),
        left_out=(*entry.left_out, *((name, IGNORED) for name in sorted(ignored))),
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
        if (
            name in imported
            or is_module
            or path.name in named
            or (is_native and path.suffix in COMPILED_SUFFIXES)
        ):
            yield name


def _ignored_files(folder: Path, files: Collection[Path]) -> set[Path]:
    """Those that git ignores, or that link to such a file, by the rules that hold for `folder`.

    These are its repository's, or else those of the .gitignore files around it. Where they ignore the whole
    folder, which the user has named, only those of them count that give a name to ignore at any depth.
    """
    folder = folder.resolve()
    forms = {file: {file.parent.resolve() / file.name, file.resolve()} for file in files}
    paths = set().union(*forms.values())
    with_rules = {place for path in paths for place in path.parents if os.path.isfile(place / ".gitignore")}
    if not with_rules and not shutil.which("git"):
        return set()
    top = ask(folder, "rev-parse", "--show-toplevel")
    around = [place for place in reversed(folder.parents) if place in with_rules]
    around = [place for place in around if not top or place.is_relative_to(top)]
    found = ignored_under(Path(top) if top else [*around, folder][0], {folder, *paths})
    if folder in found:
        lines = [line for place in around for line in (place / ".gitignore").read_bytes().splitlines()]
        names = [line for line in lines if b"/" not in line.rstrip(b"/ ") and line.strip(b"*/ ")]
        found = ignored_under(folder, paths, b"\n".join(names))
    return {file for file in files if forms[file] & found}


def ignored_under(root: Path, paths: Collection[Path], more_rules: bytes = b"") -> set[Path]:
    """Those inside `root` that `git add` would refuse there, were it a repository. They need not exist."""
    names = {f"./{p.relative_to(root).as_posix()}": p for p in paths if p != root and p.is_relative_to(root)}
    if not names or not root.is_dir():
        return set()
    with scratch_folder() as scratch:
        env = {}
        if ask(root, "rev-parse", "--show-prefix") != "":
            git(scratch, "init", "--quiet", "--template=")
            (scratch / ".git/info").mkdir()
            (scratch / ".git/info/exclude").write_bytes(more_rules)
            env = {"GIT_DIR": str(scratch / ".git"), "GIT_WORK_TREE": str(root)}
        # It takes no literal pathspecs, and with the index it would refuse a path in a submodule.
        asked = {"stdin": os.fsencode("\0".join(names)), "env": env | {"GIT_LITERAL_PATHSPECS": "0"}}
        found = answer(root, "check-ignore", "--no-index", "--stdin", "-z", statuses=(0, 1), **asked)
        matched = list(filter(None, found.split("\0")))
        tracked = answer(root, "ls-files", "-z", "--", *matched, env=env).split("\0") if matched else []
    kept = {place for name in filter(None, tracked) for place in (root / name, *(root / name).parents)}
    return {names[name] for name in matched} - kept
