"""The fast prefill path: builds prefill_kernel.cu for a call's types and strides, and launches it."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common import nvrtc
from .prefill_job import CHUNK, LOG_DECAY_FLOOR, Prefill

THREADS = 384
SHARED_BYTES = 231_808
TAIL = 45  # of 256. On an H100 a chunk without outputs takes 0.79 of the time, so both layers end together.
ARCHITECTURES = {(9, 0): "sm_90a", (10, 0): "sm_100a"}

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "float",
    torch.int32: "i32",
    torch.int64: "i64",
}
_POINTERS = (
    "cu_seqlens", "q", "k", "v", "g", "beta", "A_log", "dt_bias", "source", "target", "out",
    "read_slots", "write_slots",
)  # fmt: skip

Settings = tuple[tuple[str, Any], ...]


class Arguments(ctypes.Structure):
    """As in prefill_layout.cuh."""

    _fields_ = (
        ("cu_seqlens", ctypes.c_void_p),
        *(
            (name, ctypes.c_int32)
            for name in ("tokens", "sequences", "split", "tail", "longest_first", "prefetch")
        ),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in _POINTERS[1:]),
        *((name, ctypes.c_int32) for name in ("source_count", "target_count")),
    )


@functools.cache
def _device(index: int) -> tuple[str | None, int]:
    """The architecture to compile for, if any, and the number of multiprocessors."""
    properties = torch.cuda.get_device_properties(index)
    usable = torch.version.hip is None and nvrtc.available()
    architecture = ARCHITECTURES.get((properties.major, properties.minor)) if usable else None
    return architecture, properties.multi_processor_count


def _has_aligned_rows(tensor: Tensor) -> bool:
    outer, head, *_, last = tensor.stride()
    return (
        last == 1
        and min(outer, head) > 0
        and (tensor.data_ptr() | (outer | head) * tensor.element_size()) % 16 == 0
    )


def fits(job: Prefill) -> bool:
    """Whether the kernel can take these types and layouts."""
    states = [state for state in (job.source, job.target) if state is not None]
    return (
        job.q.dtype in (torch.bfloat16, torch.float16)
        and job.q.dtype == job.k.dtype == job.v.dtype == job.out.dtype
        and job.k.shape[2] == job.v.shape[2] == 128
        and job.q.shape[1] == job.k.shape[1]
        and job.checkpoints is None
        and 0 < job.v.shape[0] < 2**30
        and all(state.stride(2) == 128 for state in states)
        and all(map(_has_aligned_rows, (job.q, job.k, job.v, job.out, *states)))
    )


def supports(job: Prefill) -> bool:
    return job.v.is_cuda and _device(job.v.device.index)[0] is not None and fits(job)


def settings(job: Prefill, wgmma: bool, whole_head: bool = False) -> Settings:
    """All that is fixed when the kernel is compiled. None of it depends on the number of tokens."""
    layouts = []
    for name in _POINTERS:
        tensor = getattr(job, name)
        layouts.append((name, None if tensor is None else (tensor.dtype, tensor.stride()[:2])))
    decay = (
        "none" if job.g is None else "raw" if job.A_log is not None else "log" if job.g_is_log else "linear"
    )
    strength = "one" if job.beta is None else "logit" if job.beta_is_logit else "linear"
    return (
        *layouts, ("heads", (job.k.shape[1], job.v.shape[1])), ("decay", decay), ("strength", strength),
        ("normalise", job.normalise), ("zero_empty", job.zero_empty), ("wgmma", wgmma),
        ("whole_head", whole_head),
    )  # fmt: skip


def sources(fixed: Settings) -> tuple[str, dict[str, str]]:
    """The kernel's text and its headers, the generated one included."""
    given = dict(fixed)

    def type_of(name: str) -> str:
        return _TYPES[given[name][0]] if given[name] else "i32" if name.endswith("slots") else "float"

    def strides_of(name: str) -> str:
        return ", ".join(map(str, given[name][1])) if given[name] else "0"

    aliases = {
        "Element": "q", "Offset": "cu_seqlens", "Gate": "g", "Beta": "beta", "ALog": "A_log",
        "DtBias": "dt_bias", "Source": "source", "Target": "target", "ReadSlot": "read_slots",
        "WriteSlot": "write_slots",
    }  # fmt: skip
    vectors = {
        "OFFSET": "cu_seqlens", "A_LOG": "A_log", "DT_BIAS": "dt_bias", "READ": "read_slots",
        "WRITE": "write_slots",
    }  # fmt: skip
    constants = {
        "KEY_HEADS": given["heads"][0],
        "VALUE_HEADS": given["heads"][1],
        "DECAY": f"Decay::{given['decay']}",
        "STRENGTH": f"Strength::{given['strength']}",
        "LOG_DECAY_FLOOR": f"{LOG_DECAY_FLOOR}f",
        "READ_INDEXED": str(given["read_slots"] is not None).lower(),
        "WRITE_INDEXED": str(given["write_slots"] is not None).lower(),
        "BLOCK_THREADS": THREADS,
        "SHARED_BYTES": SHARED_BYTES,
        **{
            name.upper(): str(bool(given[name])).lower()
            for name in ("normalise", "zero_empty", "wgmma", "whole_head")
        },
        **{f"{constant}_STRIDE": f"i64({strides_of(name)})" for constant, name in vectors.items()},
        **{
            name.upper(): f"Strides{{{strides_of(name)}}}"
            for name in ("q", "k", "v", "out", "g", "beta", "source", "target")
        },
    }
    lines = [f"using {alias} = {type_of(name)};" for alias, name in aliases.items()]
    lines += [f"constexpr auto {name} = {value};" for name, value in constants.items()]
    source, headers = nvrtc.read_sources(Path(__file__).with_name("prefill_kernel.cu"))
    headers["prefill_settings.h"] = "\n".join([*lines, ""])
    return source, headers


def _overwrites_source(job: Prefill) -> bool:
    if job.source is None or job.target is None:
        return False
    source, target = job.source.untyped_storage(), job.target.untyped_storage()
    return -target.nbytes() < target.data_ptr() - source.data_ptr() < source.nbytes()


def _split(tokens: int, sequences: int, heads: int, multiprocessors: int) -> int:
    """log2 of the number of blocks that share a head's rows."""
    # With this much work for each multiprocessor, throughput matters more than the longest sequence.
    if 2 * sequences * heads > multiprocessors and tokens * heads >= 1024 * multiprocessors:
        return 0
    # Short sequences spend their time moving the state, which idle multiprocessors can share.
    split = 1
    while split < 3 and tokens <= 512 and sequences * heads << (split + 1) <= multiprocessors:
        split += 1
    return split


def plan(job: Prefill, multiprocessors: int) -> tuple[tuple[int, int], Arguments]:
    """The grid and its arguments, from sizes alone."""
    tokens, heads, _ = job.v.shape
    sequences = job.cu_seqlens.shape[0] - 1
    split = _split(tokens, sequences, heads, multiprocessors)
    blocks = sequences * heads << split
    queued = blocks > multiprocessors
    # If half the GPU would idle, long sequences get a second layer of blocks. It reads `source` too.
    relay = tokens > 512 and 2 * blocks <= multiprocessors and not _overwrites_source(job)
    return (blocks, 1 + relay), Arguments(
        **{name: tensor.data_ptr() for name in _POINTERS if (tensor := getattr(job, name)) is not None},
        tokens=tokens,
        sequences=sequences,
        split=split,
        tail=TAIL if relay else 0,
        longest_first=queued and 1 < sequences <= THREADS,
        prefetch=not queued,
        scale=job.scale,
        source_count=0 if job.source is None else job.source.shape[0],
        target_count=0 if job.target is None else job.target.shape[0],
    )


def boxes(job: Prefill) -> list[nvrtc.Boxes]:
    """q, k and v by (channel, row, end, head): the 32 tokens before `end`, so each chunk has an edge."""

    def describe(tensor: Tensor) -> nvrtc.Boxes:
        tokens, heads, size = tensor.shape
        token, head = 2 * tensor.stride(0), 2 * tensor.stride(1)
        sizes = (size, CHUNK, tokens + 1, heads)
        return nvrtc.Boxes(tensor.data_ptr() - CHUNK * token, sizes, (token, token, head), (64, CHUNK, 1, 1))

    return [describe(job.q), describe(job.k), describe(job.v)]


@functools.cache
def _kernel(fixed: Settings, architecture: str, device: int) -> nvrtc.Kernel:
    cubin = nvrtc.compile_cubin(*sources(fixed), architecture)
    return nvrtc.Kernel(cubin, "gdn_prefill", device, THREADS, SHARED_BYTES)


def launch(job: Prefill, wgmma: bool = True) -> None:
    """Needs `supports(job)`. Without `wgmma`, Hopper runs the code that Blackwell does."""
    device = job.v.device.index
    architecture, multiprocessors = _device(device)
    grid, arguments = plan(job, multiprocessors)
    fixed = settings(job, wgmma and architecture == "sm_90a", whole_head=arguments.split == 0)
    kernel = _kernel(fixed, architecture, device)
    with kernel.on_device():
        maps = b"".join(map(nvrtc.tensor_map, boxes(job)))
        kernel.launch(grid, arguments, ctypes.create_string_buffer(maps, len(maps)))
