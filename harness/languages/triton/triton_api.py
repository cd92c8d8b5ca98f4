"""What the contest's Triton has and the installed one lacks."""

import dis
import functools
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.languages import frames
from harness.schema.contest import INSTALL_CONTEST, TRITON_VERSION, is_contest_triton

_LISTING = Path(__file__).with_name("triton_api.txt")  # written by scripts/list_triton_api.py
_PUBLIC = ("triton.language", "triton.experimental", "triton.tools", "triton.runtime", "triton.testing")
_LEFT_OUT = {"amd", "hip", "interpreter", "semantic"}


def missing_api(error: BaseException) -> str | None:
    """The remedy, if `error` comes from using something that only the contest's version has."""
    installed = getattr(sys.modules.get("triton"), "__version__", TRITON_VERSION)
    if not is_contest_triton(installed):
        for link in frames.causes(error):
            for owner, name in _sought(link):
                if name in _contest_api().get(owner, ()):
                    what = f"`{name}` of `{owner}`" if owner.endswith("()") else f"`{owner}.{name}`"
                    return (
                        f"The solution uses {what}, which the contest's Triton {TRITON_VERSION} has and the "
                        f"installed {installed} lacks. {INSTALL_CONTEST}"
                    )
    return None


def listing() -> str:
    """The installed Triton's public names: what each module, class and function() holds, a line each."""
    import triton

    found = pkgutil.walk_packages(triton.__path__, "triton.", onerror=lambda _: None)
    modules = ["triton", *(module.name for module in found if frames.within(module.name, *_PUBLIC))]
    held: dict[str, set[str]] = {}
    for module in modules:
        if any(part.startswith("__") or part in _LEFT_OUT for part in module.split(".")):
            continue
        parent, _, last = module.rpartition(".")
        held.setdefault(parent, set()).add(last)
        for name, value in _members(importlib.import_module(module)):
            held.setdefault(module, set()).add(name)
            members = list(_members(value)) if inspect.isclass(value) else []
            if members:
                held.setdefault(value.__name__, set()).update(dict(members))
            for label, function in [(name, value), *members]:
                held.setdefault(f"{label}()", set()).update(_keywords(function))
    return "".join(
        f"{owner} {' '.join(sorted(names))}\n" for owner, names in sorted(held.items()) if owner and names
    )


def _members(owner: object) -> Iterator[tuple[str, type]]:
    for name, value in vars(owner).items():
        foreign = callable(value) and not str(getattr(value, "__module__", "")).startswith("triton")
        if not name.startswith("_") and not foreign and not inspect.ismodule(value):
            yield name, value


def _keywords(function: object) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "fn", function)).parameters  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return []
    return [name for name in parameters if name != "self" and not re.fullmatch(r"_\w*|arg\d", name)]


@functools.cache
def _contest_api() -> dict[str, list[str]]:
    return {owner: names for owner, *names in map(str.split, _LISTING.read_text().splitlines())}


def _sought(error: BaseException) -> Iterator[tuple[str, str]]:
    """The owner and the name of what could not be found."""
    step, last = frames.instruction(error), frames.innermost(error)
    if isinstance(error, AttributeError):
        kind = error.obj if inspect.isclass(error.obj) else type(error.obj)
        if inspect.ismodule(error.obj):
            yield error.obj.__name__, str(error.name)
        elif frames.within(kind.__module__, "triton"):
            yield kind.__name__, str(error.name)
    elif isinstance(error, ModuleNotFoundError):
        yield str(error.name).rpartition(".")[::2]
    elif isinstance(error, ImportError) and step and step.opname == "IMPORT_FROM":
        yield str(error.name), step.argval
    elif isinstance(error, TypeError) and frames.from_compiled_code(error):  # Python names it only in words
        if refused := re.match(
            r"(\w+)(?:\.(\w+))?\(\) got an unexpected keyword argument '(\w+)'", str(error)
        ):
            yield f"{refused[1] if refused[2] in (None, '__init__') else refused[2]}()", refused[3]
    elif last:  # a function that is kept only to say that it has gone
        code = last.tb_frame.f_code
        if not any(step.opname.startswith("RETURN") for step in dis.get_instructions(code)):
            yield frames.modules(error)[-1], code.co_name
