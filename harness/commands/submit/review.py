"""Read the future tag as the contest will, and find what is wrong with it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.commands.submit.layout import RepositoryLayout, is_config
from harness.commands.submit.repository import Repository
from harness.dataset.load import Dataset
from harness.files.scratch import scratch_folder
from harness.formats import read_solution
from harness.schema.contest import CONTEST_KERNELS, TRACKS
from harness.schema.errors import InputError
from harness.schema.problem import Problem
from harness.solutions.entry import Entry
from harness.solutions.pack import CONFIG, IN_SUBFOLDER, PACKED, SOURCE_SUFFIXES, find_configs, pack_config
from harness.solutions.resolve import stale_packed_file
from harness.solutions.rules import check_entry

_LANGUAGES = ("triton", "cuda", "python")


@dataclass
class Review:
    artefacts: list[Entry] = field(default_factory=list)  # those being submitted, as the contest packs them
    others: list[Entry] = field(default_factory=list)  # entries that the repository already holds
    problems: list[Problem] = field(default_factory=list)


def require_one_each(entries: Sequence[Entry]) -> None:
    seen: dict[str, Entry] = {}
    for entry in entries:
        first = seen.setdefault(entry.solution.definition, entry)
        if first is not entry:
            cause = f"{first.argument} and {entry.argument} are both for {entry.solution.definition}"
            raise InputError(
                cause, remedy="A tag holds one entry for each definition. Name the one you mean."
            )


def review(layout: RepositoryLayout, repository: Repository, dataset: Dataset) -> Review:
    found = Review()
    with scratch_folder() as tag:
        _write_tree(layout, repository, tag)
        _read_entries(tag, layout, found)
        found.problems += _check_root(tag, layout, repository, found)
        for entry in (*found.artefacts, *found.others):
            found.problems += check_entry(entry, dataset.definitions.get(entry.solution.definition))
        found.problems += _check_tracks(found)
    for file in layout.converted:
        cause = "the contest reads plain UTF-8, so the tag holds this file converted"
        remedy = "Your copy is left as it is. Save it as UTF-8 with no byte order mark."
        found.problems.append(Problem("encoding", cause, remedy, severity="warning").at(file))

    def as_the_users(problem: Problem) -> Problem:
        """Name the user's files, not their copies."""
        scratch, root = str(tag), str(repository.root)
        path = problem.path and problem.path.replace(scratch, root)
        return replace(problem, path=path, message=problem.message.replace(scratch, root))

    found.problems = list({str(problem): problem for problem in map(as_the_users, found.problems)}.values())
    return found


def _write_tree(layout: RepositoryLayout, repository: Repository, tag: Path) -> None:
    """Only the files that the contest could read."""
    read = (p for p in repository.tracked if p == PACKED or is_config(p) or "solution" in p.split("/")[:2])
    files = {path: repository.committed(path) for path in read if path not in layout.changes}
    for path, content in (files | layout.changes).items():
        if content is not None:
            (tag / path).parent.mkdir(parents=True, exist_ok=True)
            (tag / path).write_bytes(content)


def _read_entries(tag: Path, layout: RepositoryLayout, found: Review) -> None:
    if PACKED in layout.changes:
        (entry,) = layout.configs.values()
        found.artefacts.append(replace(entry, solution=read_solution(tag / PACKED)))
        return
    for path in find_configs(tag):
        original = layout.configs.get(path.relative_to(tag).as_posix())
        try:
            entry = pack_config(path, subfolders=False)
        except InputError as error:
            found.problems.append(Problem.of("config", error))
            continue
        found.problems += [*_check_config(entry, original or entry), *_check_files(entry)]
        if original:
            left_out = tuple(sorted(dict((*entry.left_out, *original.left_out)).items()))
            found.artefacts.append(replace(original, solution=entry.solution, left_out=left_out))
        else:
            found.others.append(entry)


def _check_config(entry: Entry, original: Entry) -> Iterator[Problem]:
    """Where we are more lenient than the contest's packer. Faults are placed in the user's own file."""
    assert entry.config and entry.source_folder
    build = entry.config.config.build

    def fault(code: str, key: str, cause: str, remedy: str) -> Problem:
        error = original.error("build", key, cause, remedy)
        return Problem.of(code, error, "error" if code == "config" else "warning")

    if build.entry_point != entry.solution.spec.entry_point:
        remedy = f'Write entry_point = "{entry.solution.spec.entry_point}".'
        yield fault("config", "entry_point", "the contest needs FILE::FUNCTION", remedy)
    if entry.source_folder != entry.config.path.parent / "solution" / (build.source_dir or build.language):
        cause = "the contest looks for sources only under solution/, beside the config"
        yield fault("config", "source_dir", cause, "Move the source folder there.")
    if build.language not in _LANGUAGES:
        cause = f'the contest\'s config takes {", ".join(_LANGUAGES)}, not "{build.language}"'
        yield fault("config", "language", cause, "Change it, or submit with --packed.")
    if build.binding == "torch":
        cause = "the starter kit's packer of March drops `binding`, and would build this for tvm-ffi"
        yield fault("binding", "binding", cause, "--packed keeps it for certain.")
    if skipped := [name for name, reason in entry.left_out if reason == IN_SUBFOLDER]:
        cause = f"{IN_SUBFOLDER}, so this entry goes without {', '.join(skipped)}"
        remedy = "Move what it needs to the top of the source folder, or submit it alone in a repository."
        yield fault("subfolder", "source_dir", cause, remedy)


def _check_files(entry: Entry) -> Iterator[Problem]:
    """The contest's packer takes every source at the top of the folder, even those that ours leaves out."""
    assert entry.config and entry.source_folder
    yield from _check_encoding(entry.config.path)
    for file in sorted(entry.source_folder.iterdir()):
        if file.is_file() and file.suffix.lower() in SOURCE_SUFFIXES:
            yield from _check_encoding(file)
            if not file.stat().st_size:
                remedy = "Write a comment in it, or remove it (`git rm`, then commit)."
                yield Problem("empty-source", "the contest's packer fails on an empty source", remedy).at(
                    file
                )


def _check_encoding(file: Path) -> Iterator[Problem]:
    """Python and the compilers skip a byte order mark; the readers of TOML and JSON do not."""
    raw = file.read_bytes()
    allowed = ("utf-8", "utf-8-sig") if file.suffix.lower() in SOURCE_SUFFIXES else ("utf-8",)
    if json.detect_encoding(raw) not in allowed or raw.decode(errors="replace").encode() != raw:
        remedy = "Save it as UTF-8 with no byte order mark, or remove it; then commit."
        yield Problem("encoding", "the contest cannot read this file: it is not plain UTF-8", remedy).at(file)


def _check_root(
    tag: Path, layout: RepositoryLayout, repository: Repository, found: Review
) -> Iterator[Problem]:
    """In the tag, and in the working tree too: the next `git add -A` would bring those files in."""
    if (tag / PACKED).is_file():
        yield from _check_encoding(tag / PACKED)
    for root in (tag, repository.root):
        stale = stale_packed_file(root / PACKED, [*found.artefacts, *found.others])
        if stale and PACKED not in layout.changes:
            yield stale
        if (root / CONFIG).is_file() and any(path.parent != tag for path in find_configs(tag)):
            cause = "a leftover root config beside other entries: the contest packs it as one more"
            remedy = "Remove it (`git rm`, then commit), or move it and its solution/ into a subfolder."
            yield Problem("root-config", cause, remedy).at(root / CONFIG)


def _check_tracks(found: Review) -> Iterator[Problem]:
    entered = [entry.solution.definition for entry in (*found.artefacts, *found.others)]
    for entry in found.others:
        if entered.count(name := entry.solution.definition) > 1:
            remedy = "Remove this one (`git rm -r`, then commit), or update it and submit its folder."
            cause = f"the tag would hold more than one entry for {name}"
            yield Problem("two-entries", cause, remedy).at(entry.argument)
    for name in dict.fromkeys(entered):
        if name not in CONTEST_KERNELS:
            cause = f"{name} is not one of the contest's definitions, so the contest will not score it"
            yield Problem("not-in-contest", cause, severity="warning")
    for track, kernels in TRACKS.items():
        missing = [name for name in kernels if name not in entered]
        if 0 < len(missing) < len(kernels):
            cause = f"half a track: {track} also has {' and '.join(missing)}"
            remedy = (
                "Unless an earlier tag holds an entry for it, it scores 0, which halves the track's score."
            )
            yield Problem("half-track", cause, remedy, severity="warning")
