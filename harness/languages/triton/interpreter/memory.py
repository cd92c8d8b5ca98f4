"""Checks every load, store and atomic against the allocation that its pointer came from.

An address has 48 bits. A pointer carries its allocation's number in those above, so it keeps it through any
arithmetic, selection or cast. One that the host passes as a plain integer has none, and is not checked.
"""

import ctypes
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from triton.runtime import interpreter

from harness.languages import frames, notes
from harness.languages.triton import journal
from harness.schema.result import Finding, Site

_ADDRESS = (1 << 48) - 1
_TAG_SHIFT = 49  # bit 48 is set, so that a step back from address 0 does not borrow from the tag
_MOST_TAGS = 1 << 14
_FIRST_PAGE = 4096
_LARGE_LANES = 512
_Bytes = ctypes.c_byte * _ADDRESS  # one type for any length, since ctypes keeps every type that it makes

_native = interpreter._interpreter
_stock_convert = interpreter._implicit_cvt


class StrayAccess(IndexError):
    """Raised only outside a candidate's process, where there is no referee to tell."""


@dataclass(frozen=True)
class _Allocation:
    name: str  # of the parameter that it was last passed as
    start: int  # these three are tagged addresses
    end: int
    argument: int


_tags: dict[tuple[int, int], int] = {}  # they last, since a kernel may store a pointer for a later one
_allocations: dict[int, _Allocation] = {}
kernel = parameter = ""  # the one being launched, and the one being converted


def install() -> None:
    interpreter._implicit_cvt = _convert
    interpreter._interpreter = _Checked()


def _convert(value: Any) -> Any:
    converted = _stock_convert(value)
    tensor = value if hasattr(value, "untyped_storage") else getattr(value, "base", None)
    if hasattr(value, "data_ptr") and hasattr(tensor, "untyped_storage"):
        storage = tensor.untyped_storage()  # type: ignore[union-attr]
        extent = storage.data_ptr(), storage.nbytes()
        tag = _tags.pop(extent, None) or _free_tag()
        _tags[extent] = tag
        high = tag << _TAG_SHIFT | _ADDRESS + 1
        argument = high + (value.data_ptr() or extent[0])  # an empty view's is null
        _allocations[tag] = _Allocation(parameter, high + extent[0], high + sum(extent), argument)
        converted.handle.data = np.array([argument], np.uint64)
    return converted


def _free_tag() -> int:
    return len(_tags) + 1 if len(_tags) + 1 < _MOST_TAGS else _tags.pop(next(iter(_tags)))


class _Checked:
    """Stands for the interpreter's native module, through which every access goes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_native, name)

    def load(self, pointers: np.ndarray, mask: np.ndarray, other: np.ndarray, dtype: Any) -> np.ndarray:
        if not (found := _elements(pointers, mask, np.dtype(dtype))):
            addresses = _addresses(pointers, mask, np.dtype(dtype).itemsize, "loads")
            return _native.load(addresses, mask, other, dtype)
        memory, indices = found
        if indices.size == pointers.size:
            return memory.take(indices)
        values = np.array(other, dtype, order="C")
        values[mask] = memory.take(indices)
        return values

    def store(self, pointers: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        mask = np.asarray(mask)  # for a descriptor or a block pointer, Triton 3.6 passes a memoryview
        if found := _elements(pointers, mask, values.dtype):
            memory, indices = found
            memory[indices.ravel()] = values.ravel() if indices.size == pointers.size else values[mask]
        else:
            _native.store(_addresses(pointers, mask, values.itemsize, "stores"), values, mask)

    def atomic_rmw(
        self, op: Any, pointers: np.ndarray, values: np.ndarray, mask: np.ndarray, order: Any
    ) -> Any:
        addresses = _addresses(pointers, mask, values.itemsize, "updates")
        return _native.atomic_rmw(op, addresses, values, mask, order)

    def atomic_cas(self, pointers: np.ndarray, old: np.ndarray, new: np.ndarray, order: Any) -> Any:
        addresses = _addresses(pointers, np.ones(pointers.shape, bool), new.itemsize, "updates")
        return _native.atomic_cas(addresses, old, new, order)


def _elements(
    pointers: np.ndarray, mask: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray] | None:
    """Memory and the live lanes' indices in it, for a large access that is aligned and inside one allocation.

    NumPy moves those several times faster than the native module.
    """
    if pointers.size < _LARGE_LANES or mask.dtype != bool or mask.shape != pointers.shape:
        return None
    live = pointers if mask.all() else pointers[mask]
    if not live.size:
        return None
    lowest, beyond = int(live.min()), int(live.max()) + dtype.itemsize
    allocation = _allocations.get(lowest >> _TAG_SHIFT)
    if not allocation or lowest < allocation.start or beyond > allocation.end:
        return None
    offsets = (live - np.uint64(lowest)).view(np.int64)
    if np.bitwise_or.reduce(offsets, axis=None) % dtype.itemsize:
        return None
    onwards = memoryview(_Bytes.from_address(lowest & _ADDRESS))
    memory = np.frombuffer(onwards, dtype, (beyond - lowest) // dtype.itemsize)
    return memory, offsets >> (dtype.itemsize.bit_length() - 1)


_sink = np.zeros(2, np.uint64)  # stray lanes go here, so that the kernel runs on and harms nothing


def _addresses(pointers: np.ndarray, mask: np.ndarray, width: int, verb: str) -> np.ndarray:
    pointers = np.asarray(pointers)
    mask = np.asarray(mask, bool).reshape(pointers.shape)
    live = pointers if mask.all() else pointers[mask]
    addresses = np.asarray(pointers & np.uint64(_ADDRESS))
    if not live.size:
        return addresses
    lowest, highest = int(live.min()), int(live.max())
    start, end = _bounds(lowest >> _TAG_SHIFT)
    if start <= lowest and highest + width <= end:
        return addresses
    stray = np.zeros(pointers.shape, bool)
    tags = pointers >> np.uint64(_TAG_SHIFT)
    for tag in np.unique(live >> np.uint64(_TAG_SHIFT)).tolist():
        start, end = _bounds(tag)
        stray |= (tags == tag) & ((pointers < np.uint64(start)) | (pointers > np.uint64(max(end - width, 0))))
    stray &= mask
    if stray.any():
        _report(int(pointers[stray].flat[0]), int(stray.sum()), width, verb)
        _sink[:] = 0
        addresses[stray] = _sink.ctypes.data
    return addresses


def _bounds(tag: int) -> tuple[int, int]:
    if allocation := _allocations.get(tag):
        return allocation.start, allocation.end
    return (1, 0) if tag else (_FIRST_PAGE, _ADDRESS >> 1)


def _report(pointer: int, lanes: int, width: int, verb: str) -> None:
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(own for own in stack if not frames.within(frames.module_of(own), "harness", "triton"))
    file, line = Path(frame.f_code.co_filename).name, frame.f_lineno
    if (place := (file, line, verb)) in journal.current.strays:
        return
    offset, where = None, "an address far from any tensor"
    if allocation := _allocations.get(pointer >> _TAG_SHIFT):
        offset, first, end = (
            (address - allocation.argument) // width
            for address in (pointer, allocation.start, allocation.end)
        )
        held = f"offsets {first} to {end - 1}" if end > first else "nothing"
        where = f"offset {offset} of `{allocation.name}`, whose allocation holds {held}"
    program = tuple(interpreter.interpreter_builder.grid_idx)
    detail = f"in program {program}: {where}{f' (and {lanes - 1} more)' * (lanes > 1)}; mask the access"
    message = f"{kernel} {verb} out of bounds at {file}:{line}, {detail}"
    site = Site(kernel=kernel, file=file, line=line, detail=detail)
    element = None if offset is None else [offset]
    code = "out-of-bounds-read" if verb == "loads" else "out-of-bounds-write"
    if not notes.report(Finding(code=code, message=message, element=element, site=site)):
        raise StrayAccess(message)
    journal.current.strays.add(place)
