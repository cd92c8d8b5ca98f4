"""Finds what size of cluster a GPU can run."""

from collections.abc import Callable

from ..common import nvrtc
from ..common.gpus import Gpu


def largest(build_for: Callable[[int], nvrtc.Build], most: int, gpu: Gpu, at_once: int = 1) -> nvrtc.Build:
    """The build with the largest clusters, of at most `most` blocks, of which the GPU runs so many at once.

    A cluster lies within one group of multiprocessors, and the groups differ from GPU to GPU and under MIG.
    """
    for size in (16, 8, 4, 2):
        if size <= most and nvrtc.resident_clusters(build := build_for(size), gpu) >= at_once:
            return build
    return build_for(1)
