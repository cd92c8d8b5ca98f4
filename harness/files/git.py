"""Running git."""

import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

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
