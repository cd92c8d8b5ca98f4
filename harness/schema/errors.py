"""The one error that users see in place of a traceback."""

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from os import PathLike
from os.path import isfile
from pathlib import Path


class InputError(Exception):
    """Something the user gave us cannot be used. Commands print it and exit with status 2."""

    def __init__(
        self,
        cause: str,
        *,
        path: str | PathLike[str] | None = None,
        line: int | None = None,
        remedy: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.path = None if path is None else str(path)
        self.line = line
        self.remedy = remedy

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.path, self.line) if part is not None)
        text = f"{place}: {self.cause}" if place else self.cause
        return f"{text}\n  {self.remedy}" if self.remedy else text


class NoSuchPath(InputError):
    """What the user named is not there at all."""


class BadValue(ValueError):
    """For a validator or a parser that knows the remedy, and not the place."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy


def refused_by_system(error: OSError, path: Path | None = None) -> InputError:
    """`path` is what the user named, if the system refused something made from it."""
    if isinstance(error, FileExistsError | NotADirectoryError) and isinstance(error.filename, str):
        wanted = Path(error.filename)
        if file := next(filter(isfile, (wanted, *wanted.parents)), None):
            return InputError(
                "a file, where a folder is needed", path=file, remedy="Move it, or name another place."
            )
    remedy = "Check the path, its permissions and the free space."
    return InputError(error.strerror or str(error), path=path or error.filename, remedy=remedy)


@contextmanager
def as_input_errors() -> Iterator[None]:
    """A path that the system refuses is the user's to put right. A reader that went away is not."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise refused_by_system(error) from error


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A remedy that names the nearest choice, or `otherwise` when none is near."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f"Did you mean {nearest[0]}?" if nearest else otherwise


def paste_remedy(rest: str) -> str | None:
    """For a syntax error at the start of `rest` that came with text pasted from a page or a chat."""
    if rest.startswith("```"):
        return "Remove the ``` lines: they are Markdown, not part of the file."
    if rest[:1].isascii():
        return None
    character = f"U+{ord(rest[0]):04X} {unicodedata.name(rest[0], '')}".rstrip()
    return f"The character there is {character}. Type it again with plain spaces and straight quotes."
