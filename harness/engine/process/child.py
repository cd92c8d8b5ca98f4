"""A child process that answers typed messages, as JSON lines, on a socket apart from whatever it prints."""

import fcntl
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, TypeVar

from harness.engine.process import sweeper

if TYPE_CHECKING:  # processes start before these are loaded
    from pydantic import BaseModel

    from harness.engine.process.arena import Arena
    from harness.engine.process.fork_server import Fork, Forked

Message = TypeVar("Message", bound="BaseModel")

LOG_BYTES = 32 * 1024  # kept from each end of a log
_MESSAGE_BYTES = 1 << 30

# -P keeps the user's folder off sys.path, where a file named like a library would shadow it.
_BOOTSTRAP = """
import gc, importlib, os, sys, traceback
gc.disable()  # until it takes requests: collecting slows the imports by a tenth
root, module, *arguments = sys.argv[1:]
if root not in sys.path:
    sys.path.insert(0, root)
try:
    importlib.import_module(module).main(*arguments)
except Exception:
    traceback.print_exc()
    os._exit(1)  # without waiting for threads
"""


def encode(message: "BaseModel", arena: "Arena | None" = None) -> bytes:
    """Its tensors go into `arena`. A lone surrogate, as in a file name, becomes "?": no record holds one."""
    named = [type(message).__name__, message.model_dump()]
    text = json.dumps(named, ensure_ascii=False, default=arena.place if arena else None)
    if arena:
        arena.flush()
    return text.encode(errors="replace") + b"\n"


def decode(line: bytes | bytearray, kinds: Sequence[type[Message]], arena: "Arena | None" = None) -> Message:
    name, fields = json.loads(line, object_hook=arena.read if arena else None)
    return {kind.__name__: kind for kind in kinds}[name].model_validate(fields)


class ChildTimeout(Exception):
    """The child did not answer in time, and was killed."""


class OverCap(Exception):
    """The child took more of the machine than it may, and was killed."""


class ChildDied(Exception):
    def __init__(self, status: int) -> None:
        self.killed = status == -signal.SIGKILL  # from outside, as when memory runs out
        how = f"exited with status {status}" if status >= 0 else f"was killed by {_signal_name(-status)}"
        super().__init__(how + (", perhaps for lack of memory" if self.killed else ""))


class Child:
    """Runs `module.main(socket, *descriptors, *arguments)`. It and all it starts die with this process.

    `environment` replaces ours, or is added to the fork server's.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str] = (),
        *,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        prefix: Sequence[str] = (),
        fork: "Fork | None" = None,
    ) -> None:
        self.scratch = sweeper.new_name()
        self._sweeper = sweeper.start_sweeper(self.scratch)
        variables = {**(environment or {}), **sweeper.create(self.scratch)}
        self._socket, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        self._output, output = os.pipe()
        passed = [theirs.fileno(), *descriptors]
        self._process: subprocess.Popen[bytes] | Forked
        try:
            if fork:
                self._process = fork(module, arguments, variables, [output, watched, *passed])
            else:
                root = str(Path(__file__).resolve().parents[3])
                python = [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _BOOTSTRAP]
                self._process = subprocess.Popen(
                    [*prefix, *python, root, module, *map(str, passed), *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[watched, *passed],
                    env=variables if environment else os.environ | variables,
                    start_new_session=True,
                )
                kill_group_on_close(watched, self._process.pid)
        finally:
            theirs.close()
            os.close(watched)
            os.close(output)
        os.set_blocking(self._output, False)
        self._received = bytearray()
        self._log = bytearray()
        self._dropped = 0
        self.closed = False
        self.excess: Callable[[], str | None] = lambda: None  # asked while it is waited for

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self.closed and self._process.poll() is None

    def send(self, message: "BaseModel", arena: "Arena | None" = None) -> None:
        line = encode(message, arena)
        with suppress(OSError):  # `receive` reports the death
            self._socket.sendall(line)

    def receive(self, timeout_s: float, *kinds: type[Message], arena: "Arena | None" = None) -> Message:
        """The next message. A child that sends anything but one of `kinds` is as good as dead."""
        deadline = monotonic() + timeout_s
        watched: list[Any] = [self._socket.fileno(), self._output]
        searched = 0
        while self._received.find(b"\n", searched) < 0:
            searched = len(self._received)
            if (
                excess := f"{_MESSAGE_BYTES >> 30} GiB in a reply"
                if searched > _MESSAGE_BYTES
                else self.excess()
            ):
                self.close()
                raise OverCap(excess)
            if monotonic() >= deadline:
                self.close()
                raise ChildTimeout
            # Polled as well, since a process that the child started may keep its socket open.
            ready = wait(watched, min(max(deadline - monotonic(), 0), 0.5))
            if self._output in ready and not self._read_log():
                watched.remove(self._output)
            if self._socket.fileno() in ready:
                if not self._read_socket():
                    raise self._death()
            elif self._process.poll() is not None:
                raise self._death()
        line, _, self._received = self._received.partition(b"\n")
        try:
            return decode(line, kinds, arena)
        except (ValueError, TypeError, KeyError):
            raise self._death() from None

    def take_log(self) -> str:
        """What the child has printed since this was last called; the middle of a long log is cut."""
        if not self.closed:
            self._read_log()
        log, dropped = self._log, self._dropped
        self._log, self._dropped = bytearray(), 0
        if dropped:
            log[LOG_BYTES:LOG_BYTES] = f"\n[{dropped} bytes cut]\n".encode()
        return log.decode(errors="replace")

    def finish(self, timeout_s: float) -> None:
        """Close it, having let it exit by itself: a tool that it runs under writes its report only then."""
        if self.closed:
            return
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        deadline = monotonic() + timeout_s
        while self._process.poll() is None and monotonic() < deadline:
            self._read_log()
            sleep(0.01)
        self.close()

    def kill(self) -> None:
        """Safe from any thread: a waiting `receive` raises ChildDied."""
        if self.closed:
            return
        import psutil  # late: three processes in turn import this module before any can load torch

        descendants = []  # compilers and grandchildren may have process groups of their own
        with suppress(psutil.Error, ProcessLookupError):
            descendants = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        deadline = monotonic() + 5
        for process in descendants:
            with suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and monotonic() < deadline:
                    sleep(0.005)

    def close(self) -> None:
        if self.closed:
            return
        self.kill()
        self.closed = True
        os.close(self._lifeline)
        self._process.wait()
        self._read_log()
        self._socket.close()
        os.close(self._output)
        sweeper.sweep(self.scratch)
        if self._sweeper:
            self._sweeper.kill()
            self._sweeper.communicate()

    def _death(self) -> ChildDied:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.close()
        return ChildDied(self._process.wait())

    def _read_socket(self) -> bool:
        try:
            data = self._socket.recv(1 << 20)
        except OSError:
            return False
        self._received += data
        return bool(data)

    def _read_log(self) -> bool:
        """False once the output is closed. Bounded, so that endless printing cannot outlast a timeout."""
        for _ in range(16):
            try:
                data = os.read(self._output, 1 << 16)
            except BlockingIOError:
                break
            if not data:
                return False
            self._log += data
            if (excess := len(self._log) - 2 * LOG_BYTES) > 0:
                del self._log[LOG_BYTES : LOG_BYTES + excess]
                self._dropped += excess
        return True


class Parent:
    """The child's end of the socket."""

    def __init__(self, descriptor: str) -> None:
        os.set_inheritable(int(descriptor), False)
        self._socket = socket.socket(fileno=int(descriptor))
        self._stream = self._socket.makefile("rwb")

    def receive(self) -> bytes:
        """Empty once the parent has gone."""
        return self._stream.readline()

    def requests(self, first: Callable[[], bytes] | None = None) -> Iterator[bytes]:
        """`first` gives one that another thread has received."""
        gc.freeze()  # what start-up made lives on, and need not be scanned again
        gc.enable()
        line = (first or self.receive)()
        while line:
            yield line
            line = self.receive()

    def send(self, line: bytes) -> None:
        self._stream.write(line)
        self._stream.flush()


def anonymous_file(size: int = 0) -> int:
    """Given a size, it keeps it if it can. Until it is written it takes no memory."""
    if not hasattr(os, "memfd_create"):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor = os.memfd_create("harness", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)  # /dev/shm may be capped
    with suppress(OSError):  # under `ulimit -f`
        if size:
            os.ftruncate(descriptor, size)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    return descriptor


def kill_group_on_close(descriptor: int, group: int) -> None:
    """Have Linux kill the group when the pipe's other end closes, even if we are killed outright."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -group)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
