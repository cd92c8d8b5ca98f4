import os
import sys

import pytest


@pytest.fixture(autouse=True)
def as_in_a_fresh_process():
    """A build changes the environment and the import system, which a candidate's process may keep."""
    environment, path = dict(os.environ), list(sys.path)
    yield
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    for name in [name for name in sys.modules if name.startswith("solution_")]:
        del sys.modules[name]
