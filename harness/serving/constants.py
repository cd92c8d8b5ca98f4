"""What a function and its helpers read from outside its arguments, as `SCALE` or `self.eps`.

A solution agreed with the function at the values that these had then, and at no others.
"""

import dis
import inspect
from argparse import Namespace
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from harness.solutions.fingerprint import LIBRARIES, code_within

Read = Callable[[], Any]
_MOST = 256  # each is read again at every call


class ReadConstant(NamedTuple):
    name: str
    read: Read
    value: Any

    def changed(self) -> bool:
        try:
            now = self.read()
            return now is not self.value and (type(now) is not type(self.value) or bool(now != self.value))
        except Exception:  # it is gone, or is now something that cannot be compared
            return True


class Constants:
    """`state` names what the function's own calls change, such as a counter or a cache. It is left out."""

    def __init__(self, function: Callable[..., Any], state: Container[str] = ()) -> None:
        self.found: list[ReadConstant] = []
        self.unfollowed: list[str] = []  # a tensor can be written unseen, through `.data` or by a kernel
        self._state = state
        self._seen: dict[tuple[int, int], Any] = {}
        self._open("", lambda: function, function)

    def _add(self, name: str, read: Read) -> None:
        with suppress(AttributeError, LookupError, TypeError):  # a builtin, or not yet set
            if name not in self._state and not _is_library(value := read()):
                self._open(name, read, value)

    def _open(self, name: str, read: Read, value: Any) -> None:
        if isinstance(value, torch.Tensor | numpy.ndarray) or len(self.found) > _MOST:
            self.unfollowed.append(name)
            self._note(name, lambda: (id(x := read()), x._version))
        elif isinstance(value, Mapping | list | tuple):
            keys = list if isinstance(value, Mapping) else lambda x: range(len(x))
            self._note(name, lambda: keys(read()))
            for key in keys(value) if self._is_new(value) else ():
                self._add(f"{name}[{key!r}]", partial(_item, read, key))
        elif isinstance(value, set):
            self._note(name, lambda: frozenset(read()))
        elif inspect.isbuiltin(value) or (inspect.ismethod(value) and _is_library(value.__func__)):
            self._add(name.rpartition(".")[0], lambda: read().__self__)
        else:
            if name:
                self._note(name, read)
            for member, reader in _members(name, value) if self._is_new(value) else ():
                self._add(member, reader)

    def _note(self, name: str, read: Read) -> None:
        with suppress(AttributeError, RuntimeError):  # an array or an inference tensor counts no writes
            self.found.append(ReadConstant(name, read, read()))

    def _is_new(self, value: Any) -> bool:
        key = id(getattr(value, "__func__", value)), id(getattr(value, "__self__", None))
        known, self._seen[key] = key in self._seen, value
        return not known


def _is_library(value: Any) -> bool:
    """A library's class or plain function, which is taken to stay as it is."""
    if inspect.isbuiltin(value):
        return value.__self__ is None or isinstance(value.__self__, ModuleType | type)
    if isinstance(value, FunctionType):
        return inspect.unwrap(value).__code__.co_filename.startswith(LIBRARIES)
    if isinstance(value, type) and value.__module__ != "__main__":  # which has no file in a notebook
        return getattr(inspect.getmodule(value), "__file__", LIBRARIES[0]).startswith(LIBRARIES)
    return False


def _members(name: str, value: Any) -> Iterator[tuple[str, Read]]:
    if isinstance(value, partial):
        for part in ("func", "args", "keywords"):
            yield f"{name}.{part}", partial(getattr, value, part)
    elif isinstance(function := inspect.unwrap(getattr(value, "__func__", value)), FunctionType):
        yield from _named_in(function, value.__self__ if inspect.ismethod(value) else None)
        for part in ("__defaults__", "__kwdefaults__") if name else ():  # the function's own are inputs
            yield f"{name}.{part}", partial(getattr, function, part)
    elif isinstance(value, torch.nn.Module | Namespace | SimpleNamespace) or not _is_library(type(value)):
        for member in (*getattr(value, "__dict__", ()), "forward", "__call__"):
            if "hooks" not in member:
                yield f"{name}.{member}", partial(getattr, value, member)


def _named_in(function: FunctionType, owner: Any) -> Iterator[tuple[str, Read]]:
    code = function.__code__
    roots: dict[str, Read] = {
        name: partial(getattr, cell, "cell_contents", None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    }
    if owner is not None and code.co_argcount:
        roots[code.co_varnames[0]] = lambda: owner
    for steps in (list(dis.get_instructions(inner)) for inner in code_within(code)):
        for start, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL":
                yield _followed(
                    step.argval, partial(function.__globals__.__getitem__, step.argval), steps[start + 1 :]
                )
            elif step.opname.startswith(("LOAD_DEREF", "LOAD_FAST")) and step.argval in roots:
                yield _followed(step.argval, roots[step.argval], steps[start + 1 :])


def _followed(name: str, read: Read, steps: list[dis.Instruction]) -> tuple[str, Read]:
    """Through the attributes and the literal keys that come next."""
    key = steps[0].argval
    if steps[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return _followed(f"{name}.{key}", lambda: getattr(read(), key), steps[1:])
    if steps[0].opname == "LOAD_CONST" and steps[1].opname == "BINARY_SUBSCR":
        return _followed(f"{name}[{key!r}]", partial(_item, read, key), steps[2:])
    return name, read


def _item(read: Read, key: Any) -> Any:
    return read()[key]
