"""Where an exception came from. Blame rests on this and on its type, since its message can say anything."""

import dis
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType

from harness.languages.triton import COMPILER_PACKAGE


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its declared causes. One that was merely being handled at the time is no cause."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        wraps = within(type(error).__module__, COMPILER_PACKAGE)
        error = error.__cause__ or (error.__context__ if wraps else None)


def passed(*errors: BaseException) -> list[FrameType]:
    """The frames that each passed through, outermost first."""
    return [frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__)]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def modules(error: BaseException) -> list[str]:
    return list(map(module_of, passed(error)))


def within(module: str, *packages: str) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def innermost(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry


def instruction(error: BaseException) -> dis.Instruction | None:
    """The bytecode instruction that raised it."""
    if entry := innermost(error):
        begun = [
            step for step in dis.get_instructions(entry.tb_frame.f_code) if step.offset <= entry.tb_lasti
        ]
        return begun[-1] if begun else None
    return None


def from_compiled_code(error: BaseException) -> bool:
    """Whether Python itself or an extension raised it, rather than a `raise` or `assert` statement."""
    step = instruction(error)
    return step is not None and step.opname not in ("RAISE_VARARGS", "RERAISE")
