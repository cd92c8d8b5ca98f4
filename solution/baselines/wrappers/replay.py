"""Runs a call of several launches as a CUDA graph, so that the gaps Python leaves between them are not timed.

A graph holds addresses, not values: every replay computes from what the tensors hold at that moment.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch


class FastestGraph:
    """Callable as its variants are. It captures them all when the arguments move, and replays the fastest."""

    def __init__(self, *variants: Callable[..., Any]) -> None:
        self._variants = variants
        self._key: tuple | None = None

    def __call__(self, *arguments: Any) -> Any:
        key = tuple(
            (x.data_ptr(), x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x
            for x in arguments
        )
        if key != self._key:
            captured = [_capture(variant, arguments) for variant in self._variants]
            self._graph, self._result = min(captured, key=lambda pair: _replay_ms(pair[0]))
            self._key = key
        self._graph.replay()
        return self._result


def _capture(call: Callable[..., Any], arguments: tuple) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(*arguments)  # compiles and tunes, which a capture forbids
        stream.synchronize()
        # torch.cuda.graph would also run the garbage collector and empty the allocator's cache.
        graph.capture_begin()
        try:
            result = call(*arguments)
        finally:
            graph.capture_end()
    return graph, result


def _replay_ms(graph: torch.cuda.CUDAGraph) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
