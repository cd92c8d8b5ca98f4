import pytest

from harness.backends.worker import Worker
from toys import DEVICE


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    """One warm referee for all of these tests, on the GPU if there is one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_HOME", str(tmp_path_factory.mktemp("home")))
        shared = Worker(DEVICE, spares=1)
    yield shared
    shared.close()
