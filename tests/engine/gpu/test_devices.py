"""Devices are found through NVML, here with two cards made up."""

from types import SimpleNamespace

import pynvml
import pytest

from harness import InputError
from harness.engine.gpu import devices
from harness.engine.gpu.devices import _torch_cuda
from harness.schema.device import CPU, Device

UUIDS = ["GPU-aa11-0000", "GPU-aa22-0000"]


@pytest.fixture(autouse=True)
def two_cards(monkeypatch):
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlSystemGetCudaDriverVersion_v2": lambda: 13000,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": {"MIG-bb": 7}.get,
        "nvmlDeviceGetUUID": UUIDS.__getitem__,
        "nvmlDeviceGetName": "Card {}".format,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(devices, "_torch_cuda", lambda: "13.2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._visible.cache_clear()
    yield
    devices._visible.cache_clear()


@pytest.mark.parametrize("names", [(), ["cuda:1"]])
def test_a_driver_older_than_torch_is_named(monkeypatch, names):
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: 12080)
    with pytest.raises(InputError, match=r"built for CUDA 13\.2.*only CUDA 12\.8"):
        devices.choose_devices(names)
    assert devices.choose_devices(["cpu"]) == ["cpu"]


@pytest.mark.parametrize(("written", "version"), [("'13.0'", "13.0"), ("None", "")])
def test_torchs_cuda_is_read_without_importing_it(monkeypatch, tmp_path, written, version):
    (tmp_path / "version.py").write_text(f"__version__ = '2.11.0'\ncuda: Optional[str] = {written}\n")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: SimpleNamespace(origin=tmp_path / "torch.py"))
    assert _torch_cuda() == version


def test_every_gpu_is_listed():
    assert devices.choose_devices(["all"]) == ["cuda:0", "cuda:1"]
    assert devices.hardware_name("cuda:1") == "Card 1"


@pytest.mark.parametrize(
    ("visible", "cards"),
    [
        ("1, 0", [1, 0]),
        ("GPU-aa22-0000", [1]),
        ("GPU-aa2,GPU-aa1", [1, 0]),
        ("MIG-bb", [7]),
        ("1,5,0", [1]),
        ("GPU-aa", []),
        ("-1", []),
        ("", []),
    ],
)
def test_only_visible_gpus_count(monkeypatch, visible, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    names = [devices.hardware_name(f"cuda:{index}") for index in range(devices.gpu_count())]
    assert names == [f"Card {card}" for card in cards]
    assert devices.choose_devices() == ["cuda:0" if cards else "cpu"]


@pytest.mark.parametrize(("visible", "own"), [("1,0", "0"), ("GPU-aa1,GPU-aa2", "GPU-aa2")])
def test_a_child_sees_only_its_own_gpu(monkeypatch, visible, own):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    environment = devices.environment_for(Device("cuda:1"))
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["CUDA_DEVICE_ORDER"]) == (own, "PCI_BUS_ID")
    assert "TRITON_INTERPRET" not in environment


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_a_driver_that_fails_leaves_the_cpu(monkeypatch, code):
    def fail():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert devices.choose_devices() == ["cpu"]


def test_idle_threads_sleep_on_a_cpu_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert devices.environment_for(CPU)["OMP_WAIT_POLICY"] == "passive"
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert devices.environment_for(CPU)["OMP_WAIT_POLICY"] == "active"
