"""The numbers, flags and strings that a function reads from outside its arguments, as `SCALE` or `self.eps`.

A solution agreed with the function at the values that they had then, and at no others.
"""

import dis
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple


class ReadConstant(NamedTuple):
    name: str
    read: Callable[[], Any]
    value: Any


def constants_of(given: Callable[..., Any]) -> list[ReadConstant]:
    """Those that its own code names. A counter that it sets is none."""
    method = given if inspect.ismethod(given) else None
    function = inspect.unwrap(method.__func__ if method else given)
    if not inspect.isfunction(function):
        return []
    code, scope = function.__code__, function.__globals__
    roots: dict[str, Callable[[], Any]] = {name: partial(scope.get, name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        roots[name] = partial(getattr, cell, "cell_contents", None)
    if method and code.co_argcount:
        roots[code.co_varnames[0]] = lambda: method.__self__
    steps, found = list(dis.get_instructions(code)), []
    stored = {step.argval for step in steps if step.opname.startswith("STORE_")}
    for start, step in enumerate(steps):
        if step.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")) and step.argval in roots:
            last, read = _followed(step.argval, roots[step.argval], steps[start + 1 :])
            with suppress(AttributeError, LookupError, TypeError):  # in a branch that cannot run yet
                if last not in stored and isinstance(value := read(), int | float | str):
                    found.append(ReadConstant(str(last), read, value))
    return found


def _followed(
    name: Any, read: Callable[[], Any], steps: list[dis.Instruction]
) -> tuple[Any, Callable[[], Any]]:
    """Through the attributes and the literal keys that come next."""
    if steps[0].opname == "LOAD_ATTR":
        return _followed(steps[0].argval, lambda: getattr(read(), steps[0].argval), steps[1:])
    if steps[0].opname == "LOAD_CONST" and steps[1].opname == "BINARY_SUBSCR":
        return _followed(steps[0].argval, lambda: read()[steps[0].argval], steps[2:])
    return name, read
