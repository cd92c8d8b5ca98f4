"""Signing, and that a failure at any step leaves the repository as it was."""

import errno
import itertools
import shutil
import subprocess

import pytest

from entry_samples import KERNEL, git, harness, make_entry, state, write
from harness.commands.submit import repository
from harness.files import writing
from harness.files.git import GitError


def seen(repo):
    """All but objects that nothing refers to."""
    files = {path: content for path, content in state(repo).items() if ".git" not in path.parts}
    folders = {path for path in repo.rglob("*") if ".git" not in path.parts or path.suffix == ".lock"}
    questions = (["for-each-ref"], ["ls-files", "--stage"], ["status", "--short", "--branch"])
    return files, folders, [git(repo, *question) for question in questions]


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
@pytest.mark.parametrize("setting", ["commit.gpgsign", "tag.gpgsign", "tag.forceSignAnnotated"])
def test_what_git_is_set_to_sign_is_signed(submit, repo, entry, tmp_path, setting):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    write(tmp_path, {"signers": f"team {(tmp_path / 'key.pub').read_text()}"})
    git(repo, "config", "gpg.format", "ssh")
    git(repo, "config", "user.signingKey", tmp_path / "key")
    git(repo, "config", "gpg.ssh.allowedSignersFile", tmp_path / "signers")
    git(repo, "config", setting, "yes")
    assert submit(entry, "--rules-only").exit_code == 0
    signed = [kind for kind in ("commit", "tag") if "SSH SIGNATURE" in git(repo, "cat-file", kind, "v1")]
    assert signed == [setting.partition(".")[0]]
    git(repo, f"verify-{signed[0]}", f"v1^{{{signed[0]}}}")


@pytest.mark.parametrize("setting", ["commit.gpgsign", "tag.gpgsign"])
def test_a_signer_that_fails_changes_nothing(submit, data, repo, entry, tmp_path, setting):
    git(repo, "config", "--global", setting, "true")
    git(repo, "config", "--global", "gpg.program", "false")
    before = seen(repo)
    done = submit(entry, "--rules-only")
    assert (done.exit_code, "sign" in done.stderr, seen(repo)) == (2, True, before)
    new = tmp_path / "new"
    done = harness("submit", entry, "--repo", new / "repo", "--tag", "v1", "--dataset", data, "--rules-only")
    assert (done.exit_code, new.exists()) == (2, False)


@pytest.mark.parametrize("error", [GitError("refused"), KeyboardInterrupt()])
def test_a_failure_after_any_step_is_undone(submit, repo, tmp_path, monkeypatch, error):
    first = make_entry(tmp_path / "a", {"kernel.py": KERNEL, "old.py": "x = 1"})
    assert submit(first, "--rules-only", tag="v0").exit_code == 0
    git(write(repo, {"notes.txt": "staged"}), "add", "notes.txt")
    second = make_entry(tmp_path / "b", {"kernel.py": f"{KERNEL}#", "new.py": "x = 1"}, language="triton")
    before, left = seen(repo), [0]

    def failing(step, counts):
        def call(*arguments, **options):
            result = step(*arguments, **options)
            left[0] -= counts(arguments)
            if left[0] == 0:
                left[0] = -1
                raise error
            return result

        return call

    changing = ("tag", "update-index", "update-ref")
    monkeypatch.setattr(repository, "git", failing(repository.git, lambda given: given[1] in changing))
    monkeypatch.setattr(writing, "_put", failing(writing._put, lambda _: 1))
    for steps in itertools.count(1):
        left[0] = steps
        if submit(second, "--rules-only").exit_code == 0:
            break
        assert seen(repo) == before, steps
    assert steps == 8


def test_a_full_disk_names_the_file_and_changes_nothing(submit, repo, entry, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = seen(repo)
    monkeypatch.setattr(writing, "_put", full)
    done = submit(entry, "--rules-only")
    assert (done.exit_code, seen(repo)) == (2, before)
    assert "double/config.toml: No space left" in done.stderr


def test_a_tag_made_during_the_evaluation_is_kept(judge, submit, repo, entry):
    judge.meanwhile = lambda: git(repo, "tag", "--force", "v1")
    assert submit(entry).exit_code == 2
    assert git(repo, "rev-parse", "v1") == git(repo, "rev-parse", "HEAD")


def test_a_locked_index_is_reported_before_the_evaluation(judge, submit, repo, entry):
    write(repo, {".git/index.lock": ""})
    done = submit(entry)
    assert (done.exit_code, "index.lock" in done.stderr, judge.jobs) == (2, True, [])
