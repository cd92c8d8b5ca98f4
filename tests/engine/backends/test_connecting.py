"""When Ray's `init` fails. A mock stands in: the real faults come by chance, and take 30 s each."""

from unittest import mock

import pytest

from harness.engine.backends.ray_connection import _init
from harness.schema.errors import InputError

ADDRESS = "ray://127.0.0.1:10001"
DEATHS = [
    "RuntimeError: Starting Ray client server failed. See ray_client_server_23000.err for detailed logs.",
    "psutil.ZombieProcess: PID still exists but it's a zombie (pid=11692)",
    "RuntimeError: Proxy failed to Connect to backend!",
]


def from_the_head(last_line):
    traceback = f"Traceback (most recent call last):\n  ...\n{last_line}\n"
    return ConnectionAbortedError(f"Initialization failure from server:\n{traceback}")


@pytest.mark.parametrize("death", DEATHS)
def test_a_client_server_that_dies_at_birth_is_started_again(death):
    ray = mock.Mock(**{"init.side_effect": [from_the_head(death), from_the_head(death), None]})
    _init(ray, ADDRESS)
    assert [call[0] for call in ray.mock_calls] == ["init", "shutdown", "init", "shutdown", "init"]


@pytest.mark.parametrize("death", DEATHS)
def test_the_third_death_is_reported_with_its_remedy(death):
    ray = mock.Mock(**{"init.side_effect": from_the_head(death)})
    with pytest.raises(InputError, match="GRPC_ENABLE_FORK_SUPPORT=0") as raised:
        _init(ray, ADDRESS)
    assert ray.init.call_count == 3
    assert death in str(raised.value)
    assert "Traceback" not in str(raised.value)


def test_a_fault_that_would_come_again_is_reported_at_once():
    ray = mock.Mock(**{"init.side_effect": RuntimeError("Version mismatch")})
    with pytest.raises(InputError, match=r"Version mismatch\n.*same versions"):
        _init(ray, ADDRESS)
    assert ray.init.call_count == 1
