"""Turns on a GPU, among all the referees of a machine: many may check, and one that times is alone.

A referee that waits for a candidate gives up its share, since a call mostly compiles, or hangs, on the host.
That call may still reach the GPU, but no other follows it, and the timer sees whether it was disturbed.

The turns are locks on four bytes of a file, so they end with their process. Without a file, nothing waits.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

_GATE, _GPU, _CALLS, _START = range(4)  # one who waits for the GPU holds the gate, so none overtakes it

_file: int | None = None
_announce: Callable[[bool], None]
_held: Literal["shared", "alone"] | None = None


def path_for(uuid: str) -> str:
    """The same for every user, whatever $TMPDIR is."""
    return f"/tmp/harness-{uuid}.lease"


def open_file(path: str) -> int | None:
    """Before the sandbox, which then keeps solutions from it."""
    with suppress(OSError):  # another user's cannot be opened with O_CREAT
        made = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(made, 0o666)
        os.close(made)
    with suppress(OSError):
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    return None


def use(file: int | None, announce: Callable[[bool], None]) -> None:
    """`announce` is told when a wait begins and ends, which is no hang."""
    global _file, _announce
    _file, _announce = file, announce


@contextmanager
def shared() -> Iterator[None]:
    with _holding("shared"):
        yield


@contextmanager
def alone() -> Iterator[None]:
    with _holding("alone"):
        yield


@contextmanager
def lent() -> Iterator[None]:
    """While another process works for this one. One who is alone stays so."""
    if _held != "shared":
        yield
        return
    _lock(_CALLS, "shared")
    with _holding(None):
        try:
            yield
        finally:
            _lock(_CALLS, None)


@contextmanager
def starting() -> Iterator[None]:
    """While new processes make their contexts.

    The driver makes one at a time, a little of each in turn, so lanes that began together would all be late.
    """
    with lent():
        if _file is None or _held:  # one who is alone could wait for ever
            yield
            return
        _wait_for(_START, "alone")
        try:
            yield
        finally:
            _lock(_START, None)


def others_at_work() -> bool:
    """For one who is alone: whether a call that began before its turn is still under way."""
    if _file is None:
        return False
    busy = not _lock(_CALLS, "alone", waiting=False)
    _lock(_CALLS, None)
    return busy


@contextmanager
def _holding(wanted: Literal["shared", "alone"] | None) -> Iterator[None]:
    before = _held
    _change(wanted)
    try:
        yield
    finally:
        _change(before)


def _change(wanted: Literal["shared", "alone"] | None) -> None:
    global _held
    if _file is None or wanted == _held:
        return
    if wanted is None or _held == "alone":
        _lock(_GPU, wanted)
    else:
        _lock(_GPU, None)  # two who kept their shares would wait for each other
        _wait_for(_GATE, "alone")
        _wait_for(_GPU, wanted)
        _lock(_GATE, None)
    _held = wanted


def _wait_for(byte: int, how: str) -> None:
    if not _lock(byte, how, waiting=False):
        _announce(True)
        _lock(byte, how)
        _announce(False)


def _lock(byte: int, how: str | None, *, waiting: bool = True) -> bool:
    assert _file is not None
    mode = {"shared": fcntl.LOCK_SH, "alone": fcntl.LOCK_EX, None: fcntl.LOCK_UN}[how]
    try:
        fcntl.lockf(_file, mode if waiting else mode | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True
