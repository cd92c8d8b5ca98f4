"""On PYTHONPATH, this stops a Python process from addressing another machine, and logs that it tried."""

import os
import sys

_LOCAL = (None, "", "localhost", "127.0.0.1", "::1")


def _log(line):
    with open(os.environ["NETWORK_LOG"], "a") as log:
        log.write(line + "\n")


def _audit(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in _LOCAL:
        _log(f"refused {host} {sys.argv}")
        raise PermissionError(f"tests stay on this machine: {host}")


_log(f"guarding {sys.orig_argv[1:3]}".replace("\n", " "))
sys.addaudithook(_audit)
