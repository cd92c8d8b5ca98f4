"""Processes take turns on a device."""

import select
import subprocess
import sys

import pytest

from harness.engine.gpu import lease

HOLDER = """
import sys
from harness.engine.gpu import lease
lease.use(lease.open_file(sys.argv[1]), lambda waiting: waiting and print("waits", flush=True))
held = []
for word in map(str.strip, sys.stdin):
    if word == "leave":
        held.pop().__exit__(None, None, None)
    elif word != "look":
        held.append(getattr(lease, word)())
        held[-1].__enter__()
    print(lease.others_at_work() if word == "look" else "done", flush=True)
"""


@pytest.fixture
def holder(tmp_path):
    started = []

    def start():
        command = [sys.executable, "-c", HOLDER, tmp_path / "lease"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        started.append(process)

        def ask(word=None):
            if word:
                process.stdin.write(f"{word}\n".encode())
            return process.stdout.readline().decode().strip()

        ask.kill = process.kill
        ask.is_silent = lambda: not select.select([process.stdout], [], [], 0.1)[0]
        return ask

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_many_check_and_one_times(holder):
    first, second, timer = holder(), holder(), holder()
    assert (first("shared"), second("shared"), timer("shared"), timer("alone")) == (*["done"] * 3, "waits")
    assert first("leave") == "done" and timer.is_silent()
    assert first("shared") == "waits"  # it cannot overtake the timer
    assert (second("leave"), timer()) == ("done", "done")
    while not first.is_silent():
        assert first() == "waits"
    assert (timer("leave"), first()) == ("done", "done")


def test_a_call_that_hangs_holds_up_no_timer_but_is_known_to_it(holder):
    hanging, timer = holder(), holder()
    assert [hanging("shared"), hanging("lent"), timer("alone"), timer("look")] == [*["done"] * 3, "True"]
    assert (hanging("leave"), timer("look")) == ("waits", "False")
    assert (timer("lent"), hanging.is_silent()) == ("done", True)  # its own candidate is being timed


def test_processes_start_in_turn_and_hold_up_no_timer(holder):
    first, second, timer = holder(), holder(), holder()
    assert [first("shared"), first("starting"), second("shared"), second("starting")] == [
        *["done"] * 3,
        "waits",
    ]
    assert (timer("alone"), timer("starting"), timer("look")) == ("done", "done", "True")
    assert (first("leave"), second()) == ("waits", "done")


def test_a_turn_ends_with_its_process(holder):
    killed, other = holder(), holder()
    assert (killed("alone"), other("alone")) == ("done", "waits")
    killed.kill()
    assert other() == "done"


def test_the_file_is_for_every_user_and_is_no_link(tmp_path):
    assert lease.open_file(str(tmp_path / "lease")) and (tmp_path / "lease").stat().st_mode & 0o777 == 0o666
    (tmp_path / "link").symlink_to(tmp_path / "target")
    assert lease.open_file(str(tmp_path / "link")) is None and not (tmp_path / "target").exists()
