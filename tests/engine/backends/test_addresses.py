import socket
import sys
import threading
from importlib.util import find_spec

import pytest

from harness.engine.backends.ray import RayBackend
from harness.schema.errors import InputError

needs_ray = pytest.mark.skipif(not (find_spec("ray") and find_spec("grpc")), reason="needs the ray extra")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"pip install 'kernel-harness\[ray\]'"):
        RayBackend("local")


@needs_ray
@pytest.mark.parametrize(
    "address",
    ["", "locale", "ray://", "127.0.0.1:port", "127.0.0.1:99999", "http://127.0.0.1:1", "[::1:1", "a..b:1"],
)
def test_a_malformed_address_is_shown_beside_the_right_forms(address):
    with pytest.raises(InputError, match=r"is not a Ray address\n.*ray://HOST:10001"):
        RayBackend(address)


@needs_ray
@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_a_port_where_nothing_listens(scheme):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"cannot reach Ray at .*refused"):
            RayBackend(f"{scheme}127.0.0.1:{held.getsockname()[1]}")


@needs_ray
def test_a_port_where_a_web_server_listens():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                connection.recv(100)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(InputError, match="what listens there is not Ray"):
            RayBackend(f"127.0.0.1:{server.getsockname()[1]}")
