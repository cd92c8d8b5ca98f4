"""The git repository that a submission goes to.

The commit is built in an index of its own, from the very bytes that were evaluated. So nothing else that
is staged or modified can enter it, and no hook can alter it.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from harness.files.git import GitError, answer, ask, git
from harness.files.scratch import scratch_folder
from harness.files.text import shell_command
from harness.files.writing import change_files, make_folder, undone_on_failure
from harness.schema.errors import InputError, suggest

_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
_ANYWHERE = Path(os.sep)  # for commands that need no repository

Changes = Mapping[str, bytes | None]  # a path in the repository -> its content, or None to delete it


class Repository:
    """A folder that is not a repository yet becomes one at the commit."""

    def __init__(self, folder: Path) -> None:
        git(_ANYWHERE, "--version")
        self.root = folder.resolve()
        self.exists = (self.root / ".git").exists()
        self.head: str | None = None
        self.tracked: dict[str, tuple[str, str]] = {}  # at HEAD: path -> (mode, object)
        if self.exists:
            self._read()
        elif self.root.exists():
            self._require_free_folder()

    def check_tag(self, tag: str, remote: str | None) -> None:
        """Raises unless the tag can be made here, and pushed to `remote` if there is one."""
        if tag.startswith("-") or ask(_ANYWHERE, "check-ref-format", f"refs/tags/{tag}") is None:
            raise InputError(f'"{tag}" cannot be the name of a git tag', remedy="Use one like submission-v1.")
        remedy = "A tag is never moved. Choose a new one: the contest takes the latest."
        for name in self._lines("tag", "--list"):
            if f"{name}/".startswith(f"{tag}/") or tag.startswith(f"{name}/"):
                raise self._error(f'the tag "{name}" already exists', remedy)
        if remote is None:
            return
        if remote not in (remotes := self.remotes()):
            advice = suggest(
                remote, remotes, f"Add it with `git remote add {remote} URL`, or leave out --push."
            )
            raise self._error(f'there is no remote "{remote}" to push to', advice)
        if git(self.root, "ls-remote", "--tags", "--", remote, f"refs/tags/{tag}"):
            raise self._error(f'the tag "{tag}" already exists on {remote}', remedy)

    def remotes(self) -> list[str]:
        return self._lines("remote")

    def committed(self, path: str) -> bytes:
        return git(self.root, "cat-file", "blob", self.tracked[path][1])

    def require_writable(self, changes: Changes) -> None:
        """Raises if making these changes to the working tree would lose anything that is not committed."""
        staged = set(self._lines("diff", "--cached", "--name-only", "--no-renames", "-z"))
        for path, content in changes.items():
            file = self.root / path
            if file.resolve() != file or file.is_dir() or any(parent.is_file() for parent in file.parents):
                raise self._error("a link, folder or file is in the way", "Move it, then submit again.", path)
            safe = [content, self.committed(path) if path in self.tracked else None]
            held = [file.read_bytes()] if file.exists() else []
            if path in staged and ask(self.root, "ls-files", "--", path):
                held.append(git(self.root, "cat-file", "blob", f":0:{path}"))
            if any(_text(version) not in map(_text, safe) for version in held):
                cause = "submitting would overwrite changes that are not committed"
                raise self._error(cause, "Commit them or move the file, then submit again.", path)

    def commit_and_tag(self, changes: Changes, written: Changes, tag: str, message: str, author: str) -> str:
        """All or nothing. `written` is the part of `changes` that the working tree lacks.

        Signing comes first, since it fails most often, and HEAD moves last. Returns the tagged commit.
        """
        with undone_on_failure() as undo:
            if not self.exists:
                self._create(undo)
            if self._head() != self.head:
                raise self._error("HEAD moved during the evaluation", "Submit again.")
            self.check_tag(tag, None)
            self.require_writable(written)
            identity = self._identity(author)
            listing = b"".join(self._index_line(path, content) for path, content in changes.items())
            commit = self._commit(listing, message, identity)
            self._tag(tag, commit, message, identity, undo)
            change_files({self.root / path: content for path, content in written.items()}, undo)
            self._stage(listing, changes, commit, undo)
            back = ["HEAD", self.head, commit] if self.head else ["-d", "HEAD", commit]
            undo.callback(ask, self.root, "update-ref", *back)  # refused unless HEAD did move
            git(self.root, "update-ref", "-m", f"submit {tag}", "HEAD", commit, self.head or "", env=identity)
        return commit

    def push(self, remote: str, tag: str) -> None:
        """The tag and the current branch, both or neither, and never by force."""
        branch = ask(self.root, "symbolic-ref", "--quiet", "HEAD")
        refs = [f"{ref}:{ref}" for ref in (branch, f"refs/tags/{tag}") if ref]
        try:
            git(self.root, "push", "--atomic", "--no-follow-tags", "--", remote, *refs)
        except GitError as error:
            again = shell_command(["git", "push", remote, tag])
            remedy = f"{error.remedy}\n  The tag is made. Once that is mended, run `{again}`."
            raise self._error("nothing was pushed", remedy) from None

    def _create(self, undo: ExitStack) -> None:
        if (self.root / ".git").exists():
            raise self._error("this became a repository during the evaluation", "Submit again.")
        make_folder(self.root, undo)
        undo.callback(shutil.rmtree, self.root / ".git", ignore_errors=True)
        git(self.root, "init", "--quiet", "--initial-branch=main")
        self.exists = True

    def _tag(self, tag: str, commit: str, message: str, identity: Mapping[str, str], undo: ExitStack) -> None:
        def remove() -> None:
            if ask(self.root, "rev-parse", "--quiet", "--verify", f"refs/tags/{tag}^{{}}") == commit:
                git(self.root, "update-ref", "-d", f"refs/tags/{tag}")

        undo.callback(remove)
        # --file makes it annotated. --annotate would too, but it overrules tag.forceSignAnnotated.
        options = ["--file=-", "--cleanup=whitespace"]
        git(self.root, "tag", *options, tag, commit, stdin=message.encode(), env=identity)

    def _stage(self, listing: bytes, changes: Changes, commit: str, undo: ExitStack) -> None:
        def staged() -> bytes:
            return git(self.root, "ls-files", "--stage", "-z", "--", *changes)

        def restore() -> None:
            if staged() != before:
                removals = b"".join(os.fsencode(f"0 {commit}\t{path}\0") for path in changes)
                git(self.root, "update-index", "-z", "--index-info", stdin=removals + before)

        before = staged()
        undo.callback(restore)
        git(self.root, "update-index", "-z", "--index-info", stdin=listing)

    def _read(self) -> None:
        git_folder = Path(answer(self.root, "rev-parse", "--absolute-git-dir"))
        for marker, operation in _UNFINISHED.items():
            if (git_folder / marker).exists():
                raise self._error(f"a {operation} is in progress", "Finish or abort it first.")
        if (lock := git_folder / "index.lock").exists():
            remedy = "Wait for it to end. If none is running, remove this file."
            raise InputError("another git command holds the index", path=lock, remedy=remedy)
        self.head = self._head()
        for line in self._lines("ls-tree", "-r", "-z", self.head) if self.head else ():
            facts, _, path = line.partition("\t")
            mode, kind, name = facts.split()
            if kind == "blob":
                self.tracked[path] = (mode, name)

    def _require_free_folder(self) -> None:
        if not self.root.is_dir():
            raise self._error("a file, not a folder", "Give --repo a repository's folder.")
        if ask(self.root, "rev-parse", "--is-bare-repository") == "true":
            remedy = "Clone it, give the clone as --repo, and add --push."
            raise self._error("a bare repository has no working tree", remedy)
        if ask(self.root, "ls-files"):
            top = ask(self.root, "rev-parse", "--show-toplevel")
            remedy = f"The contest reads a repository from its root. Give --repo {top}, or a new folder."
            raise self._error("this folder is inside a repository", remedy)

    def _error(self, cause: str, remedy: str | None, path: str = "") -> InputError:
        return InputError(cause, path=self.root / path, remedy=remedy)

    def _head(self) -> str | None:
        return ask(self.root, "rev-parse", "--quiet", "--verify", "HEAD")

    def _lines(self, *arguments: str) -> list[str]:
        output = answer(self.root, *arguments) if self.exists else ""
        return [line for line in output.split("\0" if "-z" in arguments else "\n") if line]

    def _identity(self, author: str) -> dict[str, str]:
        """Where git knows no user, the entry's author stands in, with no address."""
        roles = [role for role in ("AUTHOR", "COMMITTER") if not ask(self.root, "var", f"GIT_{role}_IDENT")]
        name = author if any(map(str.isalnum, author)) else "anonymous"
        return {
            f"GIT_{role}_{key}": value for role in roles for key, value in (("NAME", name), ("EMAIL", ""))
        }

    def _index_line(self, path: str, content: bytes | None) -> bytes:
        if content is None:
            return os.fsencode(f"0 {self.tracked[path][1]}\t{path}\0")
        name = answer(self.root, "hash-object", "-w", "--stdin", f"--path={path}", stdin=content)
        if _text(git(self.root, "cat-file", "blob", name)) != _text(content):
            cause = "a git filter changes this file, so the contest would not see what was evaluated"
            raise self._error(cause, "Take it out of the filter in .gitattributes.", path)
        mode = "100755" if self.tracked.get(path, ("",))[0] == "100755" else "100644"
        return os.fsencode(f"{mode} {name}\t{path}\0")

    def _commit(self, listing: bytes, message: str, identity: Mapping[str, str]) -> str:
        """HEAD itself, if it holds all this already."""
        with scratch_folder() as scratch:
            index = {"GIT_INDEX_FILE": str(scratch / "index")}
            git(self.root, "read-tree", self.head or "--empty", env=index)
            git(self.root, "update-index", "-z", "--index-info", stdin=listing, env=index)
            tree = answer(self.root, "write-tree", env=index)
        if self.head and tree == ask(self.root, "rev-parse", f"{self.head}^{{tree}}"):
            return self.head
        options = ["-p", self.head] if self.head else []
        if answer(self.root, "config", "--type=bool", "--default=false", "commit.gpgSign") == "true":
            options.append("--gpg-sign")  # commit-tree does not read the setting
        return answer(self.root, "commit-tree", tree, *options, stdin=message.encode(), env=identity)


def _text(content: bytes | None) -> bytes | None:
    """Git may convert line endings between the working tree and its objects."""
    return content and content.replace(b"\r\n", b"\n")
