"""Connecting to a Ray cluster, or starting one on this machine that talks to nothing outside it."""

import importlib.util
import logging
import os
import secrets
import site
import socket
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from harness.files import home
from harness.files.scratch import scratch_folder
from harness.schema.errors import InputError

_ADDRESS_FORMS = (
    "Use local, ray://HOST:10001 from any machine, or auto or HOST:6379 from a node of the cluster."
)
# Unless its home holds this file, Ray asks cloud metadata servers where it runs, even with statistics off.
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_PROBE_S = 3
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_OBJECT_STORE_BYTES = 256 << 20  # only pieces of tensor files pass through it
# Ray reads these when it is first imported, and the processes of a local cluster inherit them.
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: bind to loopback, seek no outside address
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` would upload the current folder
    "RAY_CLIENT_MAX_CONNECTION_TIMEOUT_S": "5",
    "RAY_NUM_REDIS_GET_RETRIES": "2",
    "RAY_gcs_server_request_timeout_seconds": "10",
}


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected for the length of the block."""
    for module in ("ray", "grpc") if address.startswith("ray://") else ("ray",):
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"--ray needs the {module} package", remedy="Run `pip install 'kernel-harness[ray]'`."
            )
    if address not in ("local", "auto"):
        _probe(address)
    with ExitStack() as stack:
        stack.enter_context(_environment(_SETTINGS))
        import ray

        if ray.is_initialized():  # a second `init` would fail, and cleaning up after it would end the first
            remedy = "Close the other Bench, or call ray.shutdown(), and try again."
            raise InputError("this process is already connected to Ray", remedy=remedy)

        # Ray prints the loss of a node on standard output, where it would spoil --json, and has no setting.
        stack.enter_context(mock.patch("ray._private.worker._worker_logs_enabled", False, create=True))
        warnings.filterwarnings("ignore", module=r"ray\.")
        folder = stack.enter_context(scratch_folder())
        runtime: dict[str, Any] = {
            # Every node judges by the driver's rules, whichever version it has installed.
            "py_modules": [str(home.PACKAGE)],
            "excludes": ["__pycache__", "_bundled"],
            # Empty. Without one, workers import from the current folder first, which may shadow the harness.
            "working_dir": tempfile.mkdtemp(dir=folder),
        }
        if address == "local":
            # The cluster starts with another home, which must not move the solutions' caches.
            runtime["env_vars"] = {"HOME": os.path.expanduser("~")}
            if os.environ.get("HARNESS_HOME"):  # it may be relative
                runtime["env_vars"]["HARNESS_HOME"] = str(home.data_folder())
            # Without a token, Ray would keep one in that other home.
            token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex()
            stack.enter_context(_environment({"RAY_AUTH_TOKEN": token}))
            small = {"include_dashboard": False, "num_cpus": 1, "object_store_memory": _OBJECT_STORE_BYTES}
            (folder / _BOOTSTRAP).write_text("{}\n")
            with _environment({"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}):
                _init(ray, address, runtime_env=runtime, **small)
        else:
            _init(ray, address, runtime_env=runtime)
        stack.callback(ray.shutdown)
        yield ray


def _init(ray: Any, address: str, **options: Any) -> None:
    for tries_left in (2, 1, 0):
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
            return
        except Exception as error:
            ray.shutdown()
            # The head forks a server for each client, and gRPC's fork handlers sometimes kill it at birth.
            # The message depends on when the head notices; the type does not.
            if not tries_left or not isinstance(error, ConnectionAbortedError):
                raise _unusable(address, error) from None


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Restores these variables alone: a connection lasts long, and its owner may set others meanwhile."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _probe(address: str) -> None:
    """Ray keeps trying a wrong address for minutes, so first see that something there speaks its protocol."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port or parts.path:
            raise ValueError
        parts.hostname.encode("idna")
    except ValueError:
        raise InputError(f"{address!r} is not a Ray address", remedy=_ADDRESS_FORMS) from None
    try:
        with socket.create_connection((parts.hostname, parts.port), _PROBE_S) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_GREETING)
            if connection.recv(9, socket.MSG_WAITALL)[3:4] != b"\x04":  # gRPC answers with a settings frame
                raise OSError("what listens there is not Ray")
    except OSError as error:
        raise InputError(
            f"cannot reach Ray at {address}: {error.strerror or error}",
            remedy=f"Check that the cluster is running. {_ADDRESS_FORMS}",
        ) from None


def _unusable(address: str, error: Exception) -> InputError:
    text = str(error).strip() or type(error).__name__
    detail = " ".join((text.splitlines()[-1] if "Traceback" in text else text).split())[:600]
    if address == "local":
        return InputError(f"Ray did not start: {detail}", remedy="Use --device all for this machine's GPUs.")
    advice = _ADDRESS_FORMS
    if isinstance(error, ConnectionAbortedError):
        advice = (
            "If they have, start the head with GRPC_ENABLE_FORK_SUPPORT=0; see its ray_client_server.err."
        )
    remedy = f"Both sides need the same versions of Python and Ray. {advice}"
    return InputError(f"cannot use Ray at {address}: {detail}", remedy=remedy)
