import os

import pytest
import torch

from harness.engine.process import arena
from harness.engine.process.arena import Arena
from harness.engine.referee.pool import Process
from harness.engine.referee.proxy import Proxy
from harness.schema.device import CPU, Device


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_pages_that_are_given_back_take_nothing_from_an_unread_neighbour(monkeypatch):
    monkeypatch.setattr(arena, "_KEPT_BYTES", 10_000)
    descriptor = os.memfd_create("test")
    writer, reader = Arena(descriptor, CPU), Arena(descriptor, CPU)
    tensors = [torch.randn(count) for count in (70, 9001, 20_000, 3)]
    places = [writer.place(tensor) for tensor in tensors]
    writer.flush()
    assert all(reader.read(places[index]).equal(tensors[index]) for index in (2, 1, 0, 3))
    os.close(descriptor)


class HostBuffer:
    def __init__(self, memory):
        self.memory, self.closed = memory, False

    def tensor(self):
        return self.memory

    def close(self):
        self.closed = True


def test_what_does_not_fit_the_ipc_buffer_crosses_in_the_file(tmp_path):
    memory = torch.zeros(1024, dtype=torch.uint8)
    tensors = [torch.randn(count) for count in (100, 300, 0, 64, 65)]
    with (tmp_path / "tensors").open("w+b") as file:
        writer, reader = Arena(file.fileno(), CPU), Arena(file.fileno(), CPU)
        buffers = [HostBuffer(memory), HostBuffer(memory)]
        writer.use(buffers[0])
        reader.use(buffers[1])
        places = [writer.place(tensor) for tensor in tensors]
        writer.flush()
        assert all(reader.read(place).equal(tensor) for place, tensor in zip(places, tensors, strict=True))
        memory.zero_()
        assert [bool(reader.read(place).any()) for place in places] == [False, True, False, False, True]
        writer.close()
        assert [buffer.closed for buffer in buffers] == [True, False]


@pytest.mark.gpu
def test_tensors_stay_on_the_gpu_and_the_ipc_buffer_grows():
    torch.zeros(1, device="cuda")  # the driver's calls need a context, which a referee has by then
    process = Process(Device("cuda"))
    try:
        process.wait_until_ready()
        proxy = Proxy(process, Device("cuda"), 60)
        for size in (1, 200 << 20):
            proxy.make_room(size)
            assert process.arena.ipc_bytes >= size
    finally:
        process.close()
