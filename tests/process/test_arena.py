import os

import pytest
import torch

from harness.process import arena
from harness.process.arena import Arena


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
def test_pages_that_are_given_back_take_nothing_from_an_unread_neighbour(monkeypatch):
    monkeypatch.setattr(arena, "_KEPT_BYTES", 10_000)
    descriptor = os.memfd_create("test")
    writer, reader = Arena(descriptor, "cpu"), Arena(descriptor, "cpu")
    tensors = [torch.randn(count) for count in (70, 9001, 20_000, 3)]
    places = [writer.place(tensor) for tensor in tensors]
    writer.flush()
    assert all(reader.read(places[index]).equal(tensors[index]) for index in (2, 1, 0, 3))
    os.close(descriptor)
