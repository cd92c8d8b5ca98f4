import pytest
import torch

from harness.engine.gpu.cupti import open_tracer

pytestmark = pytest.mark.gpu


def test_a_recording_leaves_nothing_behind_for_the_next():
    """The largest fills more than one buffer."""
    tracer, x = open_tracer(), torch.zeros(4, device="cuda")
    for launches in (3, 50_000, 1, 700, 2):
        with tracer.recording():
            for _ in range(launches):
                x.add_(1)
            x.cpu()
        assert len(activities := tracer.read()) == launches + 1
        assert all(0 < activity.start < activity.end for activity in activities)
        assert tracer._free and not any(buffer.raw.strip(b"\0") for buffer in tracer._free)


def test_a_wait_is_seen_only_where_the_host_asked_for_one():
    tracer, x = open_tracer(), torch.zeros(4, device="cuda").add_(1)
    with tracer.recording():
        start = tracer.now()
        x.add_(1)
        launched = tracer.now()
        torch.cuda.synchronize()
    tracer.read()
    assert (tracer.waits(start, launched), tracer.waits(launched, tracer.now())) == (False, True)
