"""Processes start on a guess at the device, before the command knows what it will run."""

import queue
import shutil
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from harness.backends.head_start import head_start
from harness.backends.local import Pool
from harness.dataset.load import open_dataset
from harness.evaluation.plan import plan
from harness.gpu import devices
from harness.process import start_up

DRIVER = """
#include <stdio.h>
#include <string.h>
int cuInit(int flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGetName(char *name, int size, int index) { snprintf(name, size, "Card %d", index); return 0; }
int cuDeviceGetUuid(char *uuid, int index) { memset(uuid, 0xa0 + index, 16); return 0; }
"""


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(devices, "_torch_has_cuda", lambda: True)
    devices._gpus.cache_clear()
    yield
    devices._gpus.cache_clear()


@pytest.fixture
def install_driver(cuda_build, tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    return lambda status: subprocess.run([*compiler, f"-DSTATUS={status}"], input=DRIVER.encode(), check=True)


def test_gpus_are_listed_by_the_driver(install_driver, tmp_path, monkeypatch):
    install_driver(0)
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "7, $1"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.choose_devices(["all"]) == ["cuda:0", "cuda:1"]
    assert devices.hardware_name("cuda:1") == "Card 1"
    assert devices.other_programs("cuda:1") == ["--id=GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1 (pid 7)"]


@pytest.mark.parametrize("status", ["100", "*(volatile int *)0"], ids=["no device", "crash"])
def test_a_driver_that_fails_leaves_the_cpu(install_driver, status):
    install_driver(status)
    assert devices.choose_devices() == ["cpu"]


@pytest.mark.parametrize(
    ("names", "visible", "guess"),
    [
        ([], "", ["cuda:0"]),
        (["all"], "4,6", ["cuda:0"]),
        (["cuda:1,cuda:0"], "4,6", ["cuda:1"]),
        (["cuda:2"], "4,6", []),
        (["cpu"], "", ["cpu"]),
    ],
)
def test_the_guess_follows_the_flag(cuda_build, monkeypatch, names, visible, guess):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.likely_devices(names) == guess


def test_no_gpu_is_touched_before_the_first_message(monkeypatch):
    events, messages = [], queue.SimpleQueue()
    monkeypatch.setattr(start_up, "_create_context", lambda: events.append("context"))
    with start_up.starting(
        SimpleNamespace(receive=messages.get), "cuda", lambda spares: events.append(spares)
    ):
        time.sleep(0.05)
        events.append("told")
        messages.put({"spares": 2})
    assert events == ["told", 2, "context"]


def test_a_pool_takes_over_the_right_guess_and_closes_the_wrong_one(project):
    dataset = open_dataset(str(project.dataset))
    with head_start(["cpu", "cuda:0"]) as started:
        right, wrong = started.values()
        with Pool(["cpu"], 2, started) as pool:
            assert wrong.closed and not started
            deadline = time.monotonic() + 60
            while len(psutil.Process(right._process.pid).children()) < 2:
                assert time.monotonic() < deadline, "the second candidate's process never started"
                time.sleep(0.05)
            verdicts = [outcome.reference.verdict for _, outcome in pool.run(plan(dataset, dataset.select()))]
            assert verdicts == ["pass"] * 3
        assert right.closed


def test_a_head_start_that_is_never_used_is_closed():
    with head_start(["cpu"]) as started:
        process = psutil.Process(started["cpu"]._process.pid)
    assert not process.is_running()
