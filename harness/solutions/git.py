"""Running git."""

import os
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

from harness.files.scratch import scratch_folder
from harness.schema.errors import InputError

# Set inside hooks, where they would aim every command at another repository.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")


class GitError(InputError):
    """Git is missing, or it refused."""


def git(
    folder: Path,
    *arguments: str,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    statuses: Collection[int] = (0,),
) -> bytes:
    environment = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    environment |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1", **(env or {})}
    command = ["git", "-C", str(folder), *arguments]
    try:
        process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
    except FileNotFoundError:
        raise GitError("git is not installed", remedy="Install it, then try again.") from None
    with process:
        try:
            output, errors = process.communicate(stdin)
        except BaseException:
            _stop(process.pid)
            process.wait()
            raise
    if process.returncode not in statuses:
        said = errors.decode(errors="replace").strip().replace("\n", "\n  ")
        raise GitError(f"git {arguments[0]} failed", path=folder, remedy=said)
    return output


def _stop(pid: int) -> None:
    """With its signer or its ssh. `subprocess.run` would use SIGKILL, after which git's lock files stay."""
    import psutil

    with suppress(psutil.Error):
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                process.terminate()


def answer(folder: Path, *arguments: str, **options: Any) -> str:
    return os.fsdecode(git(folder, *arguments, **options)).removesuffix("\n")


def ask(folder: Path, *arguments: str) -> str | None:
    """Git's one-line answer, or None if it has none."""
    try:
        return answer(folder, *arguments)
    except GitError:
        return None


def commit_of(files: Sequence[Path]) -> str | None:
    """None unless a repository tracks some of the files."""
    if not files:
        return None
    folder, paths = files[0].absolute().parent, [str(file.resolve()) for file in files]
    commit = ask(folder, "rev-parse", "--verify", "HEAD")
    if not commit or not ask(folder, "ls-files", "--", *paths):
        return None
    changes = ask(folder, "status", "--porcelain", "--ignored", "--untracked-files=all", "--", *paths)
    return commit if changes == "" else f"{commit}-dirty"


def ignored_files(folder: Path, files: Collection[Path]) -> set[Path]:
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
