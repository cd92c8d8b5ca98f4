import os
import re
import subprocess
import sys

import pytest

from harness import Bench
from harness.files.scratch import temporary_path
from harness.files.writing import replacing


def attempt(folder, body, limit="unlimited"):
    head = "import os, pathlib, sys\nfrom harness.files.writing import replacing\n"
    script = f"{head}with replacing(pathlib.Path(sys.argv[1])) as file:\n    {body}"
    command = ["sh", "-c", f'ulimit -f {limit}; exec "$@"', "-", sys.executable, "-B", "-c", script]
    return subprocess.run([*command, folder / "new/report.md"], capture_output=True, text=True)


def test_a_kill_while_writing_leaves_nothing(tmp_path):
    done = attempt(tmp_path, "file.write('x' * 100000); os.kill(os.getpid(), 9)")
    assert (done.returncode, list(tmp_path.iterdir())) == (-9, [])


@pytest.mark.parametrize("size", [2000, 100000])
def test_no_room_names_the_file_and_leaves_nothing(tmp_path, size):
    done = attempt(tmp_path, f"file.write('x' * {size})", limit=1)
    assert f"InputError: {tmp_path}/new/report.md: File too large" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("linux", [True, False])
def test_the_old_file_stays_until_the_new_one_is_whole_and_gives_it_its_mode(tmp_path, monkeypatch, linux):
    if not linux:
        monkeypatch.delattr("os.O_TMPFILE")
        monkeypatch.setattr("tempfile._O_TMPFILE_WORKS", False)
    (path := tmp_path / "report.md").write_text("old")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with replacing(path) as file:
        file.write("né")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == ("né".encode(), 0o640)
    assert list(tmp_path.iterdir()) == [path]


def test_what_a_killed_writer_left_goes_with_the_next_write_there(tmp_path):
    assert attempt(tmp_path, "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)").returncode == -9
    (left,) = (tmp_path / "new").iterdir()
    living = temporary_path(tmp_path).name
    foreign = re.sub("-[0-9a-f]{8}-", "-00000000-", left.name, count=1)
    for name in (living, foreign):
        (tmp_path / "new" / name).touch()
    assert attempt(tmp_path, "file.write('x')").returncode == 0
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"report.md", living, foreign}


def test_a_killed_runs_scratch_folder_goes_with_the_next_run(tmp_path, monkeypatch):
    script = (
        "import os\nfrom harness.files.scratch import scratch_folder\n"
        "with scratch_folder() as folder:\n    (folder / 'tensors').touch(); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert len(list(tmp_path.glob("*/tensors"))) == 1
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with Bench() as bench:
        bench.list_dataset()
    assert list(tmp_path.glob("*/tensors")) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    (path := tmp_path / "report.md").write_text("old")
    os.chown(path, 1234, 5678)
    with replacing(path) as file:
        file.write("new")
    assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == ("new", 1234, 5678)
