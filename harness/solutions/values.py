"""What can be said of a live value: where it comes from, and the source text that makes it again."""

import functools
import inspect
import json
import math
import os
import subprocess
import sys
from types import FunctionType, ModuleType
from typing import Any


def assignment_text(name: str, value: object) -> str | None:
    """Of a constant, after any import that it needs."""
    imports = {"torch": "import torch\n", "triton": "import triton.language\n"}
    constant = constant_text(value)
    return constant and f"{imports.get(module_of(value).partition('.')[0], '')}{name} = {constant}\n"


def constant_text(value: Any) -> str | None:
    """An expression for a value that holds no state of its own."""
    kind, home = type(value), type(value).__module__.partition(".")[0]
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if kind in (bool, int, str, bytes, type(None)) or (home, kind.__name__) == ("torch", "dtype"):
        return repr(value)
    if kind in (tuple, list, dict):
        parts = [*value, *value.values()] if kind is dict else value
        return (
            repr(value)
            if all(module_of(p) == "builtins" and constant_text(p) == repr(p) for p in parts)
            else None
        )
    if (home, kind.__name__) == ("triton", "constexpr") and module_of(value.value) == "builtins":
        return (inner := constant_text(value.value)) and f"triton.language.constexpr({inner})"
    return None


def python_function(value: Any) -> FunctionType | None:
    """Through decorators: Triton's keep it as `fn`, and most others as `__wrapped__`."""
    for _ in range(16):
        attributes = getattr(value, "__dict__", {}) if not isinstance(value, ModuleType | type) else {}
        if (inner := attributes.get("__wrapped__", attributes.get("fn"))) is None:
            break
        value = inner
    return value if isinstance(value, FunctionType) else None


def module_of(value: object) -> str:
    """The name of the module that it is or comes from."""
    if isinstance(value, ModuleType):
        return value.__name__
    named = python_function(value) or (
        value if inspect.isroutine(value) or isinstance(value, type) else type(value)
    )
    return getattr(named, "__module__", None) or ""


def is_local(module: str) -> bool:
    """Whether only this process can import it, from the script's folder or one that it put on the path."""
    top = sys.modules.get(module.partition(".")[0])
    if top is None or top.__name__ == "__main__":
        return module in sys.modules
    places = getattr(top, "__path__", None) or [getattr(top, "__file__", None) or ""]
    folders = {os.path.dirname(os.path.abspath(place)) for place in places if place}
    return bool(folders & (set(map(os.path.abspath, sys.path)) - _fresh_path()))


@functools.cache
def _fresh_path() -> set[str]:
    program = [sys.executable, "-P", "-c", "import json, sys; print(json.dumps(sys.path))"]
    return set(json.loads(subprocess.check_output(program).splitlines()[-1]))
