"""Torch's settings, the random generators and the environment, put back after a solution's code has run."""

import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy
import torch
from torch import _C
from torch.overrides import _get_current_function_mode_stack, _pop_mode
from torch.utils import _python_dispatch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # its getter and its setter

# Each has `_get_NAME` and `_set_NAME` in torch._C. The older names for TF32 also set the newer, so they lead.
_FLAGS = """
    float32_matmul_precision cudnn_allow_tf32 onednn_allow_tf32 cublas_allow_fp16_accumulation
    cudnn_benchmark cudnn_deterministic cudnn_enabled mkldnn_deterministic mkldnn_enabled nnpack_enabled
    math_sdp_allow_fp16_bf16_reduction sdp_priority_order blas_preferred_backend linalg_preferred_backend
    deterministic_fill_uninitialized_memory qengine warnAlways
"""
_PRECISIONS = [
    ("generic", "all"),  # a parent comes before those that inherit from it
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
_DRAWS = re.compile(r"rand|seed|rng|normal|uniform|bernoulli|multinomial|dropout|exponential|poisson|nn\.")
_CONFIGURES_COMPILER = re.compile(r"_dynamo|_inductor")


@contextmanager
def preserved(device: torch.device, source: str) -> Iterator[list[str]]:
    """Around code with the text `source`. Afterwards the list names what it changed, which is put back."""
    settings = _torch_settings(device) | {"os.environ": (lambda: dict(os.environ), _set_environment)}
    if _CONFIGURES_COMPILER.search(source):  # these take a second to import
        settings |= {name: _config(name) for name in ("torch._dynamo.config", "torch._inductor.config")}
    if threading.active_count() == 1 or _DRAWS.search(source):  # what another thread draws must stay drawn
        settings |= _generators(device)
    before = {name: _read(get) for name, (get, _) in settings.items()}
    changed: list[str] = []
    try:
        yield changed
    finally:
        for name, (get, put) in settings.items():
            if _read(get) != before[name] and before[name] is not RuntimeError:
                changed.append(name)
                put(before[name])


def random_state(device: torch.device) -> list[object]:
    return [get() for get, _ in _generators(device).values()]


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # an older name for TF32 cannot be read once it disagrees with a newer
        return RuntimeError


def _torch_settings(device: torch.device) -> dict[str, Setting]:
    settings: dict[str, Setting] = {
        "the default tensor type": (_C._get_default_device, _set_tensor_type),
        "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "the default device": (_default_device, torch.set_default_device),
        "the function modes": _stack(_get_current_function_mode_stack, _pop_mode),
        "the dispatch modes": _stack(
            _python_dispatch._get_current_dispatch_mode_stack, _python_dispatch._pop_mode
        ),
        "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly detection": (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda modes: torch.set_anomaly_enabled(*modes),
        ),
        "deterministic algorithms": (
            lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
            lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
        ),
        "the number of threads": (torch.get_num_threads, torch.set_num_threads),
        "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "the autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        "the print options": (
            lambda: dict(vars(torch._tensor_str.PRINT_OPTS)),
            lambda options: setattr(torch._tensor_str.PRINT_OPTS, "__dict__", options),
        ),
    }
    for name in _FLAGS.split():
        settings[name] = getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        settings[f"{name}_sdp"] = getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")
    for name in (f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")):
        settings[name] = getattr(_C, f"_get_{name}"), partial(_spread, getattr(_C, f"_set_{name}"))
    for place in _PRECISIONS:
        settings["fp32_precision of {} {}".format(*place)] = _of(
            _C._get_fp32_precision_getter, _C._set_fp32_precision_setter, *place
        )
    for kind in ("cpu", "cuda"):
        settings[f"autocast on {kind}"] = _of(torch.is_autocast_enabled, torch.set_autocast_enabled, kind)
        settings[f"autocast's dtype on {kind}"] = _of(
            torch.get_autocast_dtype, torch.set_autocast_dtype, kind
        )
    if device.type == "cuda":
        settings["the current stream"] = partial(torch.cuda.current_stream, device), torch.cuda.set_stream
        settings["the current device"] = torch.cuda.current_device, torch.cuda.set_device
    return settings


def _generators(device: torch.device) -> dict[str, Setting]:
    """A state is read as bytes, which compare as one value."""

    def of_torch(generator: torch.Generator) -> Setting:
        def put(state: bytes) -> None:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

        return lambda: generator.get_state().numpy().tobytes(), put

    def of_numpy() -> tuple[Any, ...]:
        return tuple(x.tolist() if isinstance(x, numpy.ndarray) else x for x in numpy.random.get_state())

    generators = {
        "torch's random state": of_torch(torch.default_generator),
        "Python's random state": (random.getstate, random.setstate),
        "NumPy's random state": (of_numpy, numpy.random.set_state),
    }
    for index, generator in enumerate(torch.cuda.default_generators if device.type == "cuda" else ()):
        generators[f"the random state of cuda:{index}"] = of_torch(generator)
    return generators


def _of(get: Callable[..., Any], put: Callable[..., object], *subject: str) -> Setting:
    return partial(get, *subject), partial(put, *subject)


def _spread(put: Callable[..., object], values: tuple[Any, ...]) -> None:
    put(*values)


def _stack(get: Callable[[], list[Any]], pop: Callable[[], object]) -> Setting:
    return lambda: len(get()), lambda depth: [pop() for _ in get()[depth:]]


def _default_device() -> torch.device | None:
    """None until one is set: setting "cpu" would leave a mode that slows every operation."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def _set_tensor_type(device: str) -> None:
    torch.set_default_tensor_type("torch.cuda.FloatTensor" if device == "cuda" else "torch.FloatTensor")


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _config(name: str) -> Setting:
    module = import_module(name)

    def get() -> dict[str, Any]:
        return {k: x for k, x in module.get_config_copy().items() if isinstance(x, int | float | str | None)}

    return get, lambda values: module.load_config(dict(values.items() - get().items()))
