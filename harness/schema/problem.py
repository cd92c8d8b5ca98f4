"""Something wrong with what the user gave us, as a value to list. What is wrong with a run is a `Finding`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Literal, Self

from harness.schema.errors import InputError

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Problem:
    """`dataclasses.asdict` gives its JSON."""

    code: str
    severity: Severity = field(default="error", kw_only=True)
    path: str | None = field(default=None, kw_only=True)
    line: int | None = field(default=None, kw_only=True)
    message: str
    remedy: str | None = None
    definition: str | None = None
    workload: str | None = None

    @classmethod
    def of(cls, code: str, error: InputError, severity: Severity = "error") -> Self:
        return cls(code, error.cause, error.remedy, severity=severity, path=error.path, line=error.line)

    def at(self, path: str | PathLike[str], line: int | None = None, **about: Any) -> Self:
        return replace(self, path=str(path), line=line, **about)

    @property
    def fatal(self) -> bool:
        return self.severity == "error"

    def as_error(self) -> InputError:
        """To raise, where the work cannot go on without what is at fault."""
        return InputError(self.message, path=self.path, line=self.line, remedy=self.remedy)

    def __str__(self) -> str:
        return str(self.as_error())


@contextmanager
def noting(problems: list[Problem], code: str = "record") -> Iterator[None]:
    """Bad input ends the block and joins `problems`, and the work goes on."""
    try:
        yield
    except InputError as error:
        problems.append(Problem.of(code, error))
