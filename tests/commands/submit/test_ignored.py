"""Files that git ignores stay out of commits, packs and pages."""

import json

import pytest

from entry_samples import KERNEL, commit, git, harness, make_entry, state, tagged, write
from harness.formats import read_solution

SECRET = "TOKEN = 'hunter2'\n"
SOURCES = {"kernel.py": KERNEL, "local.py": SECRET}


def leaked(repo):
    return git(repo, "log", "--all", "--format=", "--name-only", "-Shunter2").split()


@pytest.fixture
def pack(data, tmp_path):
    """The names of the packed sources, or the error."""

    def packed(*arguments):
        done = harness("pack", *arguments, "--dataset", data, "--out", tmp_path / "out.json")
        return done.stderr if done.exit_code else list(read_solution(tmp_path / "out.json").contents)

    return packed


@pytest.mark.parametrize(
    "rules",
    [
        {".gitignore": "local.py\n"},
        {".gitignore": "/e/solution/python/local.py\r\n"},
        {".gitignore": "e/\nlocal.py\n"},
        {".gitignore": "*\n", "e/.gitignore": "local.*\n"},
        {"e/solution/python/.gitignore": "*\n!kernel.py\n"},
    ],
)
@pytest.mark.parametrize("is_repository", [True, False])
def test_a_pack_leaves_them_out(pack, tmp_path, rules, is_repository):
    entry = make_entry(write(tmp_path / "project", rules) / "e", SOURCES)
    if is_repository:
        git(entry.parent, "init")
    assert pack(entry) == ["kernel.py"]


def test_excludes_count_and_a_file_added_by_force_does_not(pack, repo, tmp_path):
    make_entry(repo, SOURCES | {"mine.py": SECRET, "wanted.py": "x = 1\n"})
    write(tmp_path, {"repo/.git/info/exclude": "local.py\nwanted.py\n", "excludes": "mine.py\n"})
    git(repo, "config", "core.excludesFile", tmp_path / "excludes")
    git(repo, "add", "--force", "solution/python/wanted.py")
    assert pack(repo) == ["kernel.py", "wanted.py"]


def test_a_link_to_one_is_left_out_too(pack, repo):
    make_entry(write(repo, {".gitignore": "/private\n", "private/keys.py": SECRET}))
    (repo / "solution/python/keys.py").symlink_to(repo / "private/keys.py")
    assert pack(repo) == ["kernel.py"]


@pytest.mark.parametrize(
    ("head", "name"),
    [
        ("from . import local", "local.py"),
        ("def later():\n from .local import TOKEN", "local.py"),
        ("import sys; sys.path.append(HERE); import local", "local.py"),
        ("SOURCE = HERE / 'local.cu'", "local.cu"),
        ("CODE = '#include <local.cuh>'", "local.cuh"),
    ],
)
def test_one_that_the_entry_needs_is_named_and_nothing_is_sent(pack, submit, repo, head, name):
    make_entry(write(repo, {".gitignore": "local.*\n"}), {"kernel.py": f"{head}\n{KERNEL}", name: SECRET})
    before, said = state(repo), f"{name}: the entry needs this file, but git ignores it"
    done = submit(repo, "--rules-only")
    assert (done.exit_code, state(repo)) == (2, before) and said in done.stderr and said in pack(repo)


def test_a_named_file_is_meant_and_an_optional_import_is_not_needed(pack, repo):
    kernel = f"try:\n from . import local\nexcept ImportError: pass\n{KERNEL}"
    write(repo, {".gitignore": "*.py\n", "kernel.py": kernel, "local.py": SECRET})
    assert pack(repo / "kernel.py", "--definition", "double") == ["kernel.py"]


@pytest.mark.parametrize("place", ["repo", "repo/double", "elsewhere"])
@pytest.mark.parametrize("flags", [(), ("--packed",)])
def test_a_commit_leaves_them_out_and_holds_what_was_judged(submit, judge, repo, tmp_path, place, flags):
    entry = make_entry(write(tmp_path / place, {".gitignore": "local.py\n"}), SOURCES)
    done = submit(entry, *flags)
    assert (done.exit_code, leaked(repo)) == (0, []) and "local.py: git ignores it" in done.stderr
    assert {tuple(job.solutions[0].contents) for job in judge.jobs} == {("kernel.py",)}
    assert (entry / "solution/python/local.py").read_text() == SECRET
    assert "stale" not in harness("pack", entry, "--out", tmp_path / "out.json").stderr


def test_a_folder_that_becomes_a_repository_has_its_rules_already(data, tmp_path):
    entry = make_entry(write(tmp_path / "new", {".gitignore": "local.py\n"}), SOURCES)
    done = harness("submit", entry, "--repo", entry, "--tag", "v1", "--dataset", data, "--rules-only")
    assert (done.exit_code, tagged(entry)) == (0, ["config.toml", "solution/python/kernel.py"])


def test_one_that_was_taken_out_of_the_index_is_not_committed_again(submit, repo):
    commit(make_entry(repo, SOURCES | {"local.py": "TOKEN = ''\n"}))
    git(repo, "rm", "--cached", "solution/python/local.py")
    write(repo, {".gitignore": "local.py\n", "solution/python/local.py": SECRET})
    assert (submit(repo, "--rules-only").exit_code, leaked(repo)) == (0, [])
    assert "solution/python/local.py" not in tagged(repo) and (repo / "solution/python/local.py").exists()


@pytest.mark.parametrize(("place", "rule"), [("elsewhere", "local.py"), ("repo/private", "private/")])
def test_nothing_is_committed_where_the_repository_ignores_it(submit, repo, tmp_path, place, rule):
    write(repo, {".gitignore": rule})
    done = submit(make_entry(tmp_path / place, SOURCES), "--rules-only")
    assert (done.exit_code, leaked(repo)) == (2, []) and "git ignores it" in done.stderr


def test_evaluate_runs_them_and_the_page_does_not_show_them(data, repo, tmp_path):
    kernel = "from .local import TOKEN\ndef run(x):\n    return x * (len(TOKEN) - 5)\n"
    make_entry(write(repo, {".gitignore": "local.py\n"}), SOURCES | {"kernel.py": kernel})
    results = json.loads(harness("evaluate", repo, "--dataset", data, "--json").stdout)["results"]
    assert [result["verdict"] for result in results] == ["pass", "pass"]
    harness("leaderboard", "--dataset", data, "--html", tmp_path / "page.html", "--sources")
    page = (tmp_path / "page.html").read_text()
    assert "len(TOKEN)" in page and "hunter2" not in page
