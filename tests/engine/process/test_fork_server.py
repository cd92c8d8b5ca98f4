"""A fork server is a new process beside a GPU, and a copy of the referee on a CPU."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from harness.engine.process.child import Child, ChildDied
from harness.engine.process.fork_server import ForkServer

PRELOAD = """
import os
def preload():
    global loaded_in
    loaded_in = os.getpid()
def main(socket, word):
    print(word, loaded_in == os.getppid(), flush=True)
    os._exit(7)
"""
COPIES = """
import os, sys
from harness.engine.process.fork_server import ForkServer
def preload(): pass
server = ForkServer("__main__", copy=True)
os.close(int(sys.argv[1]))
sys.stdin.read()
assert server.child.alive
"""


def test_a_new_server_imports_once_and_reports_each_ending(tmp_path, monkeypatch):
    (tmp_path / "preloaded.py").write_text(PRELOAD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server = ForkServer("preloaded")
    with closing(server.child):
        for word in ("one", "two"):
            child = Child("preloaded", [word], fork=server.fork)
            with pytest.raises(ChildDied, match="exited with status 7"):
                child.receive(60)
            assert child.take_log() == f"{word} True\n"


def test_a_copy_keeps_none_of_its_parents_sockets_open():
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", COPIES, str(theirs.fileno())]
    with ours, subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]) as parent:
        theirs.close()
        ours.settimeout(60)
        assert ours.recv(1) == b""
    assert parent.returncode == 0
