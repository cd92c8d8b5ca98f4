import subprocess
import sys

import pytest

from dataset_samples import harness, harness_json


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["evaluate", "bundled", "--trials", "0"], "trials: should be greater"),
        (["evaluate", "bundled", "--trials", "many"], "'many' is not a valid integer"),
        (["evaluate", "bundled", "--watch"], "--watch"),
        (["evaluate", "--quik"], "--quik"),
        (["evalute"], "Did you mean evaluate?"),
        (["--nonsense"], "--nonsense"),
        (["leaderboard", "--csv"], "only one of"),
        (["dataset", "diff", "bundled"], "Missing argument 'NEW'"),
        (["dataset", "list", "nowhere"], "no such folder"),
    ],
)
def test_with_json_an_error_is_json(arguments, said):
    status, document = harness_json(*arguments)
    assert (status, list(document)) == (2, ["error"]) and said in document["error"]["message"]


def test_a_json_error_keeps_its_place_and_a_file_named_like_the_flag_asks_for_none():
    assert harness_json("dataset", "list", "nowhere")[1]["error"]["path"] == "nowhere"
    assert harness("pack", "--", "--json").stdout == ""


@pytest.mark.parametrize(
    ("command", "status"), [("evaluate bundled", 2), ("dataset list", 0), ("leaderboard", 0)]
)
def test_where_processes_cannot_be_run_only_running_is_refused(command, status):
    program = "import sys; sys.modules['fcntl'] = None; from harness.frontends.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *command.split()], capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr
    assert ("needs Linux" in done.stderr) == bool(status)
