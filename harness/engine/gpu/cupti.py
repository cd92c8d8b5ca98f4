"""GPU activity records from CUPTI, the library that PyTorch's CUDA builds already carry.

`torch.profiler` reads the same records, but takes longer to start and stop than a whole workload
takes to time, and cupti-python is one more package that must match the CUDA version. The few fields
read here have kept their offsets through CUDA 12 and 13; `open_tracer` checks them on a known launch.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from harness.schema.measurement import Activity

_MEMCPY, _MEMSET, _DRIVER, _RUNTIME, _KERNEL = 1, 2, 4, 5, 10
_KINDS = (_RUNTIME, _KERNEL, _DRIVER, _MEMCPY, _MEMSET)
_DIRECTIONS = {1: "host to device", 2: "device to host", 8: "device to device", 9: "host to host"}
_BUFFER_BYTES = 8 << 20
_ZEROED_BUFFERS = 5  # CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER

_KIND = struct.Struct("I")
_KERNEL_RECORD = struct.Struct("6xH8xQQ16xI40xI8xQ")  # registers, start, end, stream, correlation, name
_TRANSFER_RECORD = struct.Struct("4xIQQQ8xII")  # direction or value, bytes, start, end, stream, correlation
_API_RECORD = struct.Struct("4xIQQ8xI")  # function, start, end, correlation

_Pointer, _Size = ctypes.c_void_p, ctypes.c_size_t
_Requested = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Pointer), ctypes.POINTER(_Size), ctypes.POINTER(_Size))
_Completed = ctypes.CFUNCTYPE(None, _Pointer, ctypes.c_uint32, _Pointer, _Size, _Size)


class CuptiError(Exception):
    """CUPTI is missing, or refuses to trace this GPU."""


class Tracer:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._free: list[ctypes.Array[ctypes.c_char]] = []
        self._lent: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._filled: list[tuple[int, int]] = []
        self._api_calls: list[tuple[int, int, int]] = []  # of the last recording: start, kind, function
        self._names: dict[int, str] = {}
        self._callbacks = (_Requested(self._lend), _Completed(self._take_back))
        self._clock = ctypes.c_uint64()

    def now(self) -> int:
        self._library.cuptiGetTimestamp(ctypes.byref(self._clock))
        return self._clock.value

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The device must be idle by its end."""
        self.read()  # one that ended in an error was never read
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
        self._promise_zeros(True)
        try:
            for kind in _KINDS:
                self._call("cuptiActivityEnable", kind)
            yield
        finally:
            for kind in _KINDS:
                self._library.cuptiActivityDisable(kind)
            self._library.cuptiActivityFlushAll(1)
            self._promise_zeros(False)  # another user of CUPTI makes no such promise

    def waits(self, start: int, end: int) -> bool:
        """Whether, between these times of the recording last read, the host asked to wait for anything."""
        return any(
            self._is_wait(kind, function) for at, kind, function in self._api_calls if start < at <= end
        )

    def _is_wait(self, kind: int, function: int) -> bool:
        name = ctypes.c_char_p()
        self._library.cuptiGetCallbackName(1 if kind == _DRIVER else 2, function, ctypes.byref(name))
        return any(word in (name.value or b"") for word in (b"Wait", b"Synchronize", b"Query"))

    def _promise_zeros(self, promised: bool) -> None:
        """We clear what was used of a buffer. CUPTI would clear all of it, which costs 2.5 ms a recording."""
        size, value = _Size(1), ctypes.c_uint8(promised)
        self._library.cuptiActivitySetAttribute(_ZEROED_BUFFERS, ctypes.byref(size), ctypes.byref(value))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise CuptiError(f"{name} returned {status}")

    def _lend(self, buffer: ctypes.Array, size: ctypes.Array, most_records: ctypes.Array) -> None:
        memory = self._free.pop() if self._free else ctypes.create_string_buffer(_BUFFER_BYTES)
        self._lent[ctypes.addressof(memory)] = memory
        buffer[0], size[0], most_records[0] = ctypes.addressof(memory), _BUFFER_BYTES, 0

    def _take_back(self, _context: int, _stream: int, address: int, _size: int, used: int) -> None:
        if address in self._lent:
            self._filled.append((address, used))

    def _records(self) -> Iterator[tuple[ctypes.Array[ctypes.c_char], int]]:
        """Each record, as its buffer and its offset there."""
        next_record = self._library.cuptiActivityGetNextRecord
        while self._filled:
            address, used = self._filled.pop()
            memory = self._lent.pop(address)
            record = _Pointer()
            arguments = _Pointer(address), _Size(used), ctypes.byref(record)
            while next_record(*arguments) == 0:
                yield memory, (record.value or 0) - address
            ctypes.memset(address, 0, used)
            self._free.append(memory)

    def read(self) -> list[Activity]:
        """The last recording, once, in order of launch. This needs only the host."""
        calls: dict[int, tuple[int, int]] = {}
        work, self._api_calls = [], []
        for memory, offset in self._records():
            (kind,) = _KIND.unpack_from(memory, offset)
            if kind in (_DRIVER, _RUNTIME):
                function, start, end, correlation = _API_RECORD.unpack_from(memory, offset)
                calls[correlation] = start, end
                self._api_calls.append((start, kind, function))
            elif kind == _KERNEL:
                registers, start, end, stream, correlation, name = _KERNEL_RECORD.unpack_from(memory, offset)
                if name not in self._names:
                    self._names[name] = ctypes.string_at(name).decode(errors="replace") if name else "kernel"
                work.append((self._names[name], start, end, stream, correlation, registers))
            elif kind in (_MEMCPY, _MEMSET):
                detail, count, start, end, stream, correlation = _TRANSFER_RECORD.unpack_from(memory, offset)
                work.append((_transfer_name(kind, detail, count), start, end, stream, correlation, 0))
        activities = [
            Activity(label, start, end, stream, launched, registers, queued)
            for label, start, end, stream, correlation, registers in work
            for launched, queued in [calls.get(correlation, (start, start))]
        ]
        return sorted(activities, key=lambda activity: (activity.launched, activity.start))


@functools.cache
def open_tracer() -> Tracer | None:
    """A tracer that has been seen to work on the current device, or None."""
    try:
        tracer = Tracer(ctypes.CDLL(_library_path()))
        probe = torch.zeros(1, device="cuda")
        with tracer.recording():
            before = tracer.now()
            probe.add_(1)
            after = tracer.now()
            torch.cuda.synchronize()
    except (OSError, AttributeError, CuptiError) as error:
        print(f"CUPTI is unavailable: {error}", file=sys.stderr)
        return None
    seen = [a for a in tracer.read() if before <= a.launched <= after and 0 < a.end - a.start < 10**8]
    return tracer if len(seen) == 1 else None


def _transfer_name(kind: int, detail: int, count: int) -> str:
    """With all that FlashInfer's timer matches on. A copy's direction is `detail`'s low byte."""
    if kind == _MEMSET:
        return f"memset of {count} bytes to {detail:#x}"
    return f"memcpy of {count} bytes, {_DIRECTIONS.get(detail & 0xFF, f'kind {detail & 0xFF}')}"


def _library_path() -> str:
    """The copy that PyTorch loaded, if it did: two copies in one process would fight."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/libcupti.so" in line:
            return line.split(maxsplit=5)[5]
    return f"libcupti.so.{(torch.version.cuda or '').split('.')[0]}"
