"""The fast prefill path: builds prefill_short.cu or prefill_long.cu for a call's types and strides."""

import ctypes
import functools
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common import nvrtc
from .prefill_grid import Grid, choose_grid
from .prefill_job import CHUNK, LOG_DECAY_FLOOR, Prefill

ARCHITECTURES = {(9, 0): "sm_90a", (10, 0): "sm_100a"}


class Build(NamedTuple):
    file: str
    threads: int
    shared_bytes: int


BUILDS = {
    "short_batch": Build("prefill_short.cu", 384, 231_808),
    "half_head": Build("prefill_long.cu", 512, 232_448),
    "whole_head": Build("prefill_long.cu", 512, 232_448),
}

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "float",
    torch.int32: "i32",
    torch.int64: "i64",
}
_JOB_TENSORS = (
    "cu_seqlens", "q", "k", "v", "g", "beta", "A_log", "dt_bias", "source", "target", "out",
    "read_slots", "write_slots",
)  # fmt: skip
_TENSORS = (*_JOB_TENSORS, "checkpoints", "checkpoint_starts", "checkpoint_slots")
_COUNTS = (
    "teams", "page", "tail", "phase", "source_count", "target_count",
    "checkpoint_every", "checkpoint_count", "checkpoint_entries",
)  # fmt: skip

Settings = tuple[tuple[str, Any], ...]


class Arguments(ctypes.Structure):
    """As in prefill_layout.cuh."""

    _fields_ = (
        ("cu_seqlens", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("tokens", "sequences", "split")),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_int32) for name in _COUNTS),
        *((name, ctypes.c_void_p) for name in (*_TENSORS[1:], "summaries")),
    )


@functools.cache
def _device(index: int) -> tuple[str | None, int]:
    """The architecture to compile for, if any, and the number of multiprocessors."""
    properties = torch.cuda.get_device_properties(index)
    architecture = None if torch.version.hip else ARCHITECTURES.get((properties.major, properties.minor))
    if architecture and not nvrtc.available():
        architecture = None
        warnings.warn(
            "Gated DeltaNet prefill takes its Triton path, which is several times slower, because NVRTC "
            "cannot be loaded. Install the cuda-bindings package that matches torch's CUDA.",
            RuntimeWarning,
            stacklevel=1,
        )
    return architecture, properties.multi_processor_count


def _tensors(job: Prefill) -> dict[str, Tensor | None]:
    """By their names in `Arguments`."""
    kept = job.checkpoints
    checkpoints = (kept.states, kept.starts, kept.slots) if kept else (None, None, None)
    return dict(zip(_TENSORS, (*(getattr(job, name) for name in _JOB_TENSORS), *checkpoints), strict=True))


def _has_aligned_rows(tensor: Tensor) -> bool:
    outer, head, *_, last = tensor.stride()
    return (
        last == 1
        and min(outer, head) > 0
        and (tensor.data_ptr() | (outer | head) * tensor.element_size()) % 16 == 0
    )


def fits(job: Prefill) -> bool:
    """Whether the kernels can take this job. All others go to the Triton path."""
    kept = job.checkpoints
    states = [state for state in (job.source, job.target, kept and kept.states) if state is not None]
    return (
        job.q.dtype in (torch.bfloat16, torch.float16)
        and job.q.dtype == job.k.dtype == job.v.dtype == job.out.dtype
        and job.k.shape[2] == job.v.shape[2] == 128
        and (kept is None or kept.prefix_lens is None)  # A prefix can put a checkpoint inside a chunk.
        and 0 < job.v.shape[0] < 2**30
        and job.cu_seqlens.shape[0] < 2**20
        and all(state.stride(2) == 128 for state in states)
        and all(map(_has_aligned_rows, (job.q, job.k, job.v, job.out, *states)))
    )


def supports(job: Prefill) -> bool:
    return job.v.is_cuda and fits(job) and _device(job.v.device.index)[0] is not None


def settings(job: Prefill, wgmma: bool, build: str) -> Settings:
    """All that is fixed when a kernel is compiled. None of it depends on the number of tokens."""
    layouts = [
        (name, None if tensor is None else (tensor.dtype, tensor.stride()[:2]))
        for name, tensor in _tensors(job).items()
    ]
    heads = tuple(tensor.shape[1] for tensor in (job.out, job.q, job.k, job.v))
    decay = (
        "none" if job.g is None else "raw" if job.A_log is not None else "log" if job.g_is_log else "linear"
    )
    strength = "one" if job.beta is None else "logit" if job.beta_is_logit else "linear"
    return (
        *layouts, ("heads", heads), ("decay", decay), ("strength", strength), ("normalise", job.normalise),
        ("zero_empty", job.zero_empty), ("wgmma", wgmma), ("build", build),
    )  # fmt: skip


def sources(fixed: Settings) -> tuple[str, dict[str, str]]:
    """The kernel's text and its headers, the generated one included."""
    given = dict(fixed)
    build = BUILDS[given["build"]]

    def type_of(name: str) -> str:
        return _TYPES[given[name][0]] if given[name] else "i32" if name.endswith("slots") else "float"

    def strides_of(name: str) -> str:
        return ", ".join(map(str, given[name][1])) if given[name] else "0"

    aliases = {
        "Element": "q", "Offset": "cu_seqlens", "Gate": "g", "Beta": "beta", "ALog": "A_log",
        "DtBias": "dt_bias", "Source": "source", "Target": "target", "ReadSlot": "read_slots",
        "WriteSlot": "write_slots", "Checkpoint": "checkpoints", "CheckpointStart": "checkpoint_starts",
        "CheckpointSlot": "checkpoint_slots",
    }  # fmt: skip
    vectors = {
        "OFFSET": "cu_seqlens", "A_LOG": "A_log", "DT_BIAS": "dt_bias", "READ": "read_slots",
        "WRITE": "write_slots", "CHECKPOINT_START": "checkpoint_starts",
        "CHECKPOINT_SLOT": "checkpoint_slots",
    }  # fmt: skip
    switches = {
        "READ_INDEXED": "read_slots", "WRITE_INDEXED": "write_slots", "CHECKPOINTED": "checkpoints",
        "CHECKPOINT_INDEXED": "checkpoint_slots", "NORMALISE": "normalise", "ZERO_EMPTY": "zero_empty",
        "WGMMA": "wgmma",
    }  # fmt: skip
    constants = {
        **dict(zip(("HEADS", "QUERY_HEADS", "KEY_HEADS", "VALUE_HEADS"), given["heads"], strict=True)),
        "BUILD": f"Build::{given['build']}",
        "DECAY": f"Decay::{given['decay']}",
        "STRENGTH": f"Strength::{given['strength']}",
        "LOG_DECAY_FLOOR": f"{LOG_DECAY_FLOOR}f",
        "THREADS": build.threads,
        "SHARED_BYTES": build.shared_bytes,
        **{constant: str(bool(given[name])).lower() for constant, name in switches.items()},
        **{f"{constant}_STRIDE": f"i64({strides_of(name)})" for constant, name in vectors.items()},
        **{
            name.upper(): f"Strides{{{strides_of(name)}}}"
            for name in ("q", "k", "v", "out", "g", "beta", "source", "target", "checkpoints")
        },
    }
    lines = [f"using {alias} = {type_of(name)};" for alias, name in aliases.items()]
    lines += [f"constexpr auto {name} = {value};" for name, value in constants.items()]
    source, headers = nvrtc.read_sources(Path(__file__).with_name(build.file))
    headers["prefill_settings.h"] = "\n".join([*lines, ""])
    return source, headers


def _overlap(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return False
    one, other = first.untyped_storage(), second.untyped_storage()
    return -other.nbytes() < other.data_ptr() - one.data_ptr() < one.nbytes()


def grid_for(job: Prefill, multiprocessors: int) -> Grid:
    tokens, heads, _ = job.out.shape
    written = (job.target, job.checkpoints.states if job.checkpoints else None)
    in_place = any(_overlap(job.source, states) for states in written)
    return choose_grid(tokens, job.cu_seqlens.shape[0] - 1, heads, multiprocessors, in_place)


def launches(job: Prefill, grid: Grid) -> tuple[list[Arguments], Tensor | None]:
    """Each launch's arguments, and the scratch memory that they name."""
    tensors = {name: tensor for name, tensor in _tensors(job).items() if tensor is not None}
    rows = {name: tensor.shape[0] for name, tensor in tensors.items()}
    if grid.segmented:
        tensors["summaries"] = job.v.new_empty((grid.teams, job.out.shape[1], 128, 128), dtype=torch.float32)
    first = Arguments(
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        tokens=rows["v"],
        sequences=rows["cu_seqlens"] - 1,
        split=grid.split,
        scale=job.scale,
        teams=grid.teams,
        page=grid.page,
        tail=grid.tail,
        source_count=rows.get("source", 0),
        target_count=rows.get("target", 0),
        checkpoint_every=min(job.checkpoints.every, 2**30) if job.checkpoints else 0,
        checkpoint_count=rows.get("checkpoints", 0),
        checkpoint_entries=rows.get("checkpoint_slots", rows.get("checkpoints", 0)),
    )
    if not grid.segmented:
        return [first], None
    second = Arguments.from_buffer_copy(first)
    first.phase, second.phase = 1, 2
    return [first, second], tensors["summaries"]


def boxes(job: Prefill) -> list[nvrtc.Boxes]:
    """q, k, v and out by (channel, row, window, head): a window is any 32 tokens, so each chunk has an edge.

    No window that is used reaches outside its tensor, so whatever TMA touches to fill a box is mapped.
    """

    def describe(tensor: Tensor) -> nvrtc.Boxes:
        tokens, heads, size = tensor.shape
        token, head = 2 * tensor.stride(0), 2 * tensor.stride(1)
        sizes = (size, CHUNK, max(tokens - CHUNK + 1, 1), heads)
        return nvrtc.Boxes(tensor.data_ptr(), sizes, (token, token, head), (64, CHUNK, 1, 1))

    return [describe(tensor) for tensor in (job.q, job.k, job.v, job.out)]


@functools.cache
def _kernel(fixed: Settings, architecture: str, device: int) -> nvrtc.Kernel:
    build = BUILDS[dict(fixed)["build"]]
    cubin = nvrtc.compile_cubin(*sources(fixed), architecture)
    return nvrtc.Kernel(cubin, "gdn_prefill", device, build.threads, build.shared_bytes)


def launch(job: Prefill, wgmma: bool = True, grid: Grid | None = None) -> None:
    """Needs `supports(job)`. Without `wgmma`, Hopper runs the code that Blackwell does."""
    device = job.v.device.index
    architecture, multiprocessors = _device(device)
    grid = grid or grid_for(job, multiprocessors)
    kernel = _kernel(settings(job, wgmma and architecture == "sm_90a", grid.build), architecture, device)
    phases, _scratch = launches(job, grid)
    with kernel.on_device():
        maps = b"" if grid.build == "short_batch" else b"".join(map(nvrtc.tensor_map, boxes(job)))
        for arguments in phases:
            kernel.launch(grid.blocks, arguments, ctypes.create_string_buffer(maps))
