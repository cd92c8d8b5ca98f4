"""A store and a lock file of that release, on a problem in another format than the contest's."""

import json
import shutil
from pathlib import Path

import pytest

from dataset_samples import harness_json
from harness.results import counting
from harness.results.store import Store
from harness.results.store.results import store_path


@pytest.fixture(autouse=True)
def released(private_home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/8354903", tmp_path / "released"))
    store_path().parent.mkdir()
    shutil.copy("results.sqlite", store_path())


def test_every_row_opens_and_the_leaderboard_is_as_it_was(monkeypatch):
    with Store.open() as store:
        stored = store.snapshot().measurements
        assert [store.details(m.id).verdict for m in stored] == ["pass", "fail", "pass"]
        assert all(store.solution(m.solution).spec.languages == ["pytorch"] for m in stored)
        assert store.problems == []
    monkeypatch.setattr(counting, "JUDGE_VERSION", 0)  # as the judge was then
    then = json.loads(Path("leaderboard.json").read_text())
    assert harness_json("leaderboard", "--dataset", "problem") == (0, then)


def test_the_lock_file_stands_for_its_dataset():
    status, report = harness_json("dataset", "diff", "dataset.lock", "problem", "--exit-code")
    assert (status, [part["status"] for part in report["definitions"]]) == (0, ["unchanged"])
