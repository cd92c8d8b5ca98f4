"""A module that asks about the GPU as it is imported, to choose its tiles or its grid, is told of a B200."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from harness.languages.cache import is_solution_module
from harness.languages.frames import module_of
from harness.languages.triton.interpreter.limits import MockGpuObject
from harness.schema.contest import CAPABILITY
from harness.schema.targets import SHARED_KIB

_ARCHITECTURE = 10 * CAPABILITY[0] + CAPABILITY[1]
_PROPERTIES = MockGpuObject(
    name="NVIDIA B200",
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    multi_processor_count=148,
    total_memory=178 << 30,
    L2_cache_size=126 << 20,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=1 << 16,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=SHARED_KIB[_ARCHITECTURE] << 10,
    shared_memory_per_multiprocessor=(SHARED_KIB[_ARCHITECTURE] + 1) << 10,
)
_ANSWERS = {
    "get_device_properties": _PROPERTIES,
    "get_device_capability": CAPABILITY,
    "get_device_name": _PROPERTIES.name,
    "current_device": 0,
    "is_bf16_supported": True,
}
_DRIVER = MockGpuObject(
    get_active_torch_device=lambda: torch.device("cpu"),  # where its tensors are
    get_current_device=lambda: 0,
    get_device_capability=lambda *_: CAPABILITY,
    get_current_target=lambda: GPUTarget("cuda", _ARCHITECTURE, _PROPERTIES.warp_size),
    utils=MockGpuObject(
        get_device_properties=lambda _: {
            "multiprocessor_count": _PROPERTIES.multi_processor_count,
            "max_shared_mem": _PROPERTIES.shared_memory_per_block_optin,
            "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
            "warpSize": _PROPERTIES.warp_size,
        }
    ),
)


def install() -> None:
    if torch.cuda.device_count():
        return
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
    drivers = type(triton.runtime.driver)
    drivers.active = property(_answering(drivers.active.fget, _DRIVER))


def _answering(real: Callable[..., Any], answer: object) -> Callable[..., Any]:
    """Libraries are told the truth."""

    @functools.wraps(real)
    def asked(*args: Any, **kwargs: Any) -> Any:
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        own = [frame for frame in stack if is_solution_module(module_of(frame))]
        importing = own[:1] == stack[:1] and any(frame.f_code.co_name == "<module>" for frame in own)
        return answer if importing else real(*args, **kwargs)

    return asked
