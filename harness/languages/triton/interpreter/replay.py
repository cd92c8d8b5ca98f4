"""Remembers what Triton's front end makes of an operation, which takes longer than the arithmetic.

Promotion, broadcasting and checks depend on the arguments' types and constants alone, as they must in a
compiler. So the builder's calls are recorded the first time, and from then on are simply made again.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

_ARITHMETIC = "add sub mul truediv floordiv mod and or xor lshift rshift gt ge lt le eq ne"
_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
    *("__neg__", "__invert__", "__getitem__", "to"),
)
_FUNCTIONS = (
    "load store arange full cast where minimum maximum dot trans reshape expand_dims broadcast_to "
    "abs exp exp2 log log2 sqrt rsqrt"
)
_MOST_RECORDINGS = 2048
_PLAIN = (int, float, bool, str, type(None))


@dataclass
class _Recording:
    """Calls on a list of values: the arguments' handles, and then constants and results as they arise."""

    values: list[Any]
    varying: dict[int, int]  # by a handle's id, its place
    calls: list[tuple[Callable[..., Any], list[int], int]] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)  # by id, what was built from nothing that varies
    returned: int = 0
    attributes: dict[str, Any] = field(default_factory=dict)  # the returned tensor's
    repeatable: bool = True

    def place(self, value: Any) -> int:
        if id(value) in self.varying:
            return self.varying[id(value)]
        if isinstance(value, TensorHandle) and id(value) not in self.constants:  # not the builder's work
            self.repeatable = False
        self.values.append(value)
        return len(self.values) - 1

    def note(self, method: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
        if all(id(arg) in self.constants for arg in args if isinstance(arg, TensorHandle)):
            self.constants[id(result)] = result
            return
        self.calls.append((method, [*map(self.place, args)], len(self.values)))
        if isinstance(result, TensorHandle):
            self.varying[id(result)] = len(self.values)
        elif result is not None:
            self.repeatable = False
        self.values.append(result)

    def finish(self, result: tl.tensor) -> None:
        self.returned, self.attributes = self.place(result.handle), vars(result) | {"handle": None}
        for place in self.varying.values():
            self.values[place] = None
        self.varying, self.constants = {}, {}

    def replay(self, handles: list[TensorHandle]) -> tl.tensor:
        values = handles + self.values[len(handles) :]
        for method, places, target in self.calls:
            values[target] = method(*map(values.__getitem__, places))
        result = object.__new__(tl.tensor)
        result.__dict__ = {**self.attributes, "handle": values[self.returned]}
        return result


_recordings: dict[Hashable, _Recording] = {}
_current: _Recording | None = None


def replacements() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Owner, name and replacement. The language must be patched for the interpreter."""
    functions = _FUNCTIONS.split()
    for owner, names in ((tl.tensor, _METHODS), (tl, functions), (tl.core, functions)):
        yield from ((owner, name, _remembering(vars(owner)[name])) for name in names if name in vars(owner))


def data_of(tensor: tl.tensor) -> Any:
    """For a branch or an index. If the front end takes one on a scalar, its calls may differ next time."""
    if _current and tensor.handle.data.size == 1:
        _current.repeatable = False
    return tensor.handle.data


def _remembering(operation: Callable[..., Any]) -> Callable[..., Any]:
    def remembered(*args: Any, **kwargs: Any) -> Any:
        if _current:
            return operation(*args, **kwargs)
        key: list[Any] = [operation]
        if kwargs:
            kwargs.pop("_semantic", None)
            key += kwargs
        handles = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is tl.tensor and type(value.handle) is TensorHandle:
                key.append(value.type.name)
                handles.append(value.handle)
            elif type(value) is int:
                key.append(value)
            elif constant := _constant(value):
                key.append(constant)
            else:
                return operation(*args, **kwargs)
        if not (recording := _recordings.get(tuple(key))):
            return _record(tuple(key), operation, args, kwargs)
        return recording.replay(handles) if recording.repeatable else operation(*args, **kwargs)

    return remembered


def _constant(value: Any) -> tuple[Any, ...] | None:
    """What tells it from any other, or None if it is not a constant."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, repr(value)  # 0.0 equals -0.0, and a NaN nothing
    if kind is tl.constexpr:
        parts = [value.value]
    elif kind is slice:
        parts = [value.start, value.stop, value.step]
    elif kind in (tuple, list):
        parts = value
    else:
        return (kind, value.name) if kind is tl.dtype else None
    inner = [*map(_constant, parts)]
    return (kind, *inner) if all(inner) else None


def _record(key: Hashable, operation: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    global _current
    handles: list[TensorHandle] = []

    def distinct(value: Any) -> Any:
        """Or `x * x` would stand for `x * y`."""
        if type(value) is not tl.tensor:
            return value
        handles.append(TensorHandle(value.handle.data, value.handle.dtype))
        return tl.tensor(handles[-1], value.type)

    args, kwargs = tuple(map(distinct, args)), {name: distinct(value) for name, value in kwargs.items()}
    _current = recording = _Recording([*handles], {id(handle): n for n, handle in enumerate(handles)})
    builder.__class__ = _Recorder
    try:
        result = operation(*args, **kwargs)
    finally:
        _current, builder.__class__ = None, InterpreterBuilder
    if len(_recordings) >= _MOST_RECORDINGS:
        _recordings.clear()
    if type(result) is tl.tensor:
        recording.finish(result)
        _recordings[key] = recording
    return result


class _Recorder(InterpreterBuilder):
    def __getattribute__(self, name: str) -> Any:
        member = super().__getattribute__(name)
        if not name.startswith(("create_", "get_")):
            return member

        def recorded(*args: Any, **kwargs: Any) -> Any:
            assert _current
            self.__class__ = InterpreterBuilder  # the calls that it makes itself are part of it
            try:
                result = member(*args, **kwargs)
            finally:
                self.__class__ = _Recorder
            _current.note(member, args, result)
            _current.repeatable &= not kwargs
            return result

        return recorded
