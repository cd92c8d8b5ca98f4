import json

import pytest
import torch

from harness.schema.device import CPU, Device
from harness.schema.result import Environment


@pytest.mark.parametrize("name", ["cpu", "cuda", "cuda:1"])
def test_torch_and_records_take_a_device_as_its_name(name):
    device = Device(name)
    assert torch.device(device) == torch.device(name) and json.dumps(device) == f'"{name}"'
    assert Environment(device=device).model_dump()["device"] == name
    assert (device.is_gpu, device.interprets) == (name != "cpu", name == "cpu")


def test_a_cpu_asks_cuda_nothing(monkeypatch):
    monkeypatch.setattr(torch, "cuda", None)
    CPU.synchronize()
    CPU.release_memory()
    assert (CPU.works(), CPU.memory_bytes, CPU.capability, CPU.timer) == (True, 0, None, "wall-clock")


@pytest.mark.gpu
def test_a_gpu_knows_itself_and_gives_back_only_much_memory():
    gpu = Device("cuda")
    assert gpu.works() and gpu.capability == torch.cuda.get_device_capability()
    assert gpu.memory_bytes == torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    for size, kept in ((64 << 20, True), (gpu.memory_bytes // 8, False)):
        torch.empty(size, dtype=torch.uint8, device=gpu)
        gpu.release_memory()
        assert (torch.cuda.memory_reserved() >= size) == kept
