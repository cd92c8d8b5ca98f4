import subprocess
import sys

import pytest

from harness.formats.writing import replacing


def attempt(folder, body, limit="unlimited"):
    head = "import os, pathlib, sys\nfrom harness.formats.writing import replacing\n"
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
