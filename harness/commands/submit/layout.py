"""Where each entry's files go in the repository."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from harness.commands.submit.repository import Repository
from harness.files.reading import read_source
from harness.formats import format_of
from harness.formats.flashinfer.config import About, BuildTable, Config, config_text
from harness.schema.errors import InputError
from harness.solutions.entry import Entry
from harness.solutions.ignored import IGNORED, ignored_error, ignored_under
from harness.solutions.imports import MAX_SOURCE_BYTES
from harness.solutions.pack import CONFIG, PACKED, SOURCE_SUFFIXES, solution_json


@dataclass
class RepositoryLayout:
    configs: dict[str, Entry] = field(default_factory=dict)  # by the config's path in the repository
    changes: dict[str, bytes | None] = field(default_factory=dict)  # to commit; None deletes
    written: dict[str, bytes | None] = field(default_factory=dict)  # those that the working tree lacks
    converted: list[Path] = field(default_factory=list)  # the user's files that are committed as plain UTF-8

    def write(self, path: str, text: str | None) -> None:
        self.changes[path] = self.written[path] = None if text is None else text.encode()


def lay_out(entries: Sequence[Entry], repository: Repository, *, packed: bool) -> RepositoryLayout:
    """An entry that lies where the contest looks stays there. Any other is copied to DEFINITION/."""
    layout = RepositoryLayout()
    for entry in entries:
        config = _own_config(entry, repository.root)
        if config:
            _keep(entry, repository, layout)
        layout.configs[config or _copy(entry, repository, layout)] = entry
    others = [path for path in repository.tracked if is_config(path) and path not in layout.configs]
    alone = len(entries) == 1 and not others
    if packed and not alone:
        cause = f"the contest reads nothing but {PACKED} when it is there, so it would hide other entries"
        raise InputError(
            cause, path=repository.root, remedy="Leave out --packed, or use a repository for each."
        )
    if packed or (alone and not _contest_packs(entries[0], repository.root)):
        layout.write(PACKED, solution_json(entries[0].solution))
    generated = layout.written.keys() & {PACKED, *layout.configs}
    users = [repository.root / p for p, content in layout.changes.items() if content and p not in generated]
    if ignored := ignored_under(repository.root, users):
        raise ignored_error(min(ignored))
    return layout


def is_config(path: str) -> bool:
    return PurePosixPath(path).name == CONFIG and path.count("/") <= 1


def _contest_packs(entry: Entry, root: Path) -> bool:
    """It skips subfolders, may drop `binding`, and flattens no entry that stays where it is."""
    if entry.solution.spec.binding == "torch":
        return False
    if entry.config and entry.config.config.build.flatten and _own_config(entry, root):
        return False
    return all("/" not in path and path.lower().endswith(SOURCE_SUFFIXES) for path in entry.solution.contents)


def _own_config(entry: Entry, root: Path) -> str | None:
    if entry.config is None:
        return None
    path = entry.config.path.parent.resolve() / entry.config.path.name
    relative = path.relative_to(root).as_posix() if path.is_relative_to(root) else ""
    return relative if is_config(relative) else None


def _keep(entry: Entry, repository: Repository, layout: RepositoryLayout) -> None:
    assert entry.config and entry.source_folder
    beside = entry.config.path.parent

    def place(file: Path) -> str:
        path = Path(os.path.normpath(beside.resolve() / os.path.relpath(file, beside)))
        if path.resolve() != path or not path.is_relative_to(repository.root):
            cause = "this is a link or lies outside the repository, so the tag would not hold it"
            raise InputError(cause, path=file, remedy="Copy it in, or submit to a separate repository.")
        return path.relative_to(repository.root).as_posix()

    folder = PurePosixPath(place(entry.source_folder))
    own = list(map(place, entry.files))
    # After `git rm --cached`, such a file is still in the last commit.
    dropped = [os.path.normpath(folder / name) for name, reason in entry.left_out if reason == IGNORED]
    for path in dict.fromkeys([*own, *_committed_sources(repository, folder)]):
        file = repository.root / path
        content = layout.changes[path] = file.read_bytes() if file.is_file() and path not in dropped else None
        if content and path in own:
            text = read_source(file, MAX_SOURCE_BYTES).encode()
            if content.replace(b"\r\n", b"\n") != text:
                layout.changes[path] = text
                layout.converted.append(file)


def _copy(entry: Entry, repository: Repository, layout: RepositoryLayout) -> str:
    solution, spec = entry.solution, entry.solution.spec
    if not (other := format_of(entry.solution)).contest_rules:
        remedy = 'Give its spec one "language" in place of "languages".'
        raise InputError(
            f"a solution in {other.title}'s format, not the contest's", path=entry.argument, remedy=remedy
        )
    folder = re.sub(r"[^\w-]", "_", solution.definition, flags=re.ASCII)[:200]
    about = About(license=entry.licence, **solution.model_dump(exclude={"spec", "sources"}))
    config = Config(solution=about, build=BuildTable(source_dir=spec.language, **spec.model_dump()))
    for path in _committed_sources(repository, PurePosixPath(folder, "solution")):
        layout.write(path, None)
    layout.write(f"{folder}/{CONFIG}", config_text(config))
    for source in solution.sources:
        file = PurePosixPath(folder, "solution", spec.language, source.path)
        if any(part.lower().rstrip(". ") == ".git" for part in file.parts):
            raise InputError(
                f'git cannot hold a source named "{source.path}"', path=entry.argument, remedy="Rename it."
            )
        layout.write(str(file), source.content)
    return f"{folder}/{CONFIG}"


def _committed_sources(repository: Repository, folder: PurePosixPath) -> list[str]:
    sources = (path for path in repository.tracked if path.lower().endswith(SOURCE_SUFFIXES))
    return [path for path in sources if PurePosixPath(path).is_relative_to(folder)]
