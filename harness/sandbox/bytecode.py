"""Confined code cannot cache an installed package's bytecode, which uv leaves out. The coordinator does."""

import importlib.machinery
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.sandbox.places import within
from harness.sandbox.policy import Policy

LIST = "uncached"  # in the referee's temporary folder
_MOST_BYTES = 4 << 20
# By hash: a source's time is read after its text, so an edit between the two would pass for the old code.
_COMPILE = ("-I", "-m", "compileall", "--invalidation-mode", "checked-hash", "-i", "-")


def list_uncached_in(file: str, policy: Policy) -> None:
    """Python calls this method when it has had to compile a module."""
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data

    def set_data(self: Any, *arguments: Any, **keywords: Any) -> None:
        if not within(os.path.realpath(self.path), policy.read):
            return write(self, *arguments, **keywords)
        with suppress(OSError):
            listed = os.open(file, os.O_WRONLY | os.O_APPEND)
            os.write(listed, os.fsencode(self.path) + b"\n")
            os.close(listed)

    loader.set_data = set_data


def cache_listed(folder: str, policy: Policy) -> subprocess.Popen[bytes] | None:
    """In the background. Whatever is listed, it compiles only sources that the policy lets all code read."""
    with suppress(OSError, ValueError):
        with open(os.open(Path(folder, LIST), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+b") as file:
            listed = os.fsdecode(file.read(_MOST_BYTES)).splitlines()
            file.truncate(0)
        sources = [
            path
            for path in map(os.path.realpath, set(listed))
            if path.endswith(".py")
            and within(path, policy.read)
            and os.access(os.path.dirname(path), os.W_OK)
        ]
        if sources:
            quiet = subprocess.DEVNULL
            compiler = subprocess.Popen(
                [sys.executable, *_COMPILE],
                stdin=subprocess.PIPE,
                stdout=quiet,
                stderr=quiet,
                start_new_session=True,
            )
            assert compiler.stdin
            with compiler.stdin:
                compiler.stdin.write(os.fsencode("\n".join(sources)))
            threading.Thread(target=compiler.wait, daemon=True).start()
            return compiler
    return None
