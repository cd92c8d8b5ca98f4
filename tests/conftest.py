import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any test module is imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test sees the user's store, caches or default dataset."""
    monkeypatch.setenv("HARNESS_HOME", str(tmp_path / "harness-home"))
    monkeypatch.delenv("FIB_DATASET_PATH", raising=False)


@pytest.fixture(scope="session")
def real_data():
    """A folder with contest-march, contest-february and flashinfer-trace, cut to small workloads."""
    return _folder_from("HARNESS_REAL_DATA")


@pytest.fixture(scope="session")
def real_records():
    """The same three datasets with every workload and trace, and no tensor files."""
    return _folder_from("HARNESS_REAL_RECORDS")


def _folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a folder of contest datasets")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    """One warm referee for every test that asks, on the GPU if there is one."""
    from harness.backends.worker import Worker
    from toys import DEVICE

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_HOME", str(tmp_path_factory.mktemp("home")))
        shared = Worker(DEVICE, spares=1)
    yield shared
    shared.close()
