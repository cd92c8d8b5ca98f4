"""Read text and JSON as people save them. Every failure is an InputError that names its place."""

import codecs
import io
import json
import os
import re
import stat
import tokenize
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from importlib.util import decode_source
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from harness.schema.errors import InputError, NoSuchPath, paste_remedy
from harness.schema.validation import invalid

MAX_FILE_BYTES = 64 * 2**20
MAX_JSONL_BYTES = 2**30  # trace files grow, and one log may take 5 MiB
LFS_POINTER = "version https://git-lfs.github.com/spec/"
LFS_REMEDY = "Run `git lfs pull` in the dataset folder, then try again."

M = TypeVar("M", bound=BaseModel)
AnyPath = str | os.PathLike[str]

_UNDECODED = re.compile("[\udc80-\udcff]")
_CODING = re.compile(r"^([ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+", re.MULTILINE)


def read_text(path: AnyPath, limit: int = MAX_FILE_BYTES) -> str:
    """UTF-8, UTF-16 or UTF-32 text with no byte order mark, and with every line ending as "\\n"."""
    text = _read_leniently(path, limit)
    _require_decoded(text, path, 1)
    return text


def read_source(path: AnyPath, limit: int) -> str:
    """As `read_text`, and Python by its coding line, which then names UTF-8: that is how sources travel."""
    try:
        declared, _ = tokenize.detect_encoding(io.BytesIO(raw := _read_bytes(path, limit)).readline)
    except SyntaxError:  # UTF-16, or a fault that reading or parsing will place
        return read_text(path, limit)
    if not os.fspath(path).lower().endswith(".py") or codecs.lookup(declared).name.startswith("utf-8"):
        return read_text(path, limit)
    try:
        text = decode_source(raw)
    except (UnicodeError, LookupError) as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        remedy = "Save the file as UTF-8, and remove its coding line."
        cause = f"not {declared} text, though its coding line says so"
        raise InputError(cause, path=path, line=line, remedy=remedy) from None
    return text if text.isascii() else _CODING.sub(r"\1utf-8", text, count=1)


def read_model(path: AnyPath, model: type[M]) -> M:
    return parse_model(read_text(path), model, path)


def jsonl_lines(path: AnyPath) -> Iterator[tuple[int, str]]:
    """Each record's line number and text, for `parse_model`. Raises only if the whole file is unreadable."""
    text = _read_leniently(path, MAX_JSONL_BYTES)
    if _is_one_document(text):
        remedy = "Write one record a line, with no indentation and no enclosing [ ]."
        raise InputError("this is one JSON document, not JSONL", path=path, line=1, remedy=remedy)
    for number, line in enumerate(text.split("\n"), 1):
        line = line.lstrip("\ufeff")  # files that were joined carry a mark each
        if line.strip():
            yield number, line


def parse_json(text: str, path: AnyPath, first_line: int = 1) -> Any:
    _require_decoded(text, path, first_line)
    if not text.strip():
        raise InputError("the file is empty", path=path, remedy="Restore its contents, or remove it.")
    try:
        return from_json(text.rstrip())
    except ValueError as error:
        place = re.fullmatch(r"(.*) at line (\d+) column (\d+)", str(error), re.DOTALL)
        cause, line = (f"{place[1]} at column {place[3]}", int(place[2])) if place else (str(error), 1)
        remedy = "Mend the syntax there: JSON has double quotes, no comments and no trailing commas."
        if cause.startswith("recursion limit"):
            cause, remedy = "nested more than 200 levels deep", "No record needs that; write it again."
        elif cause.startswith("EOF"):
            remedy = "The record ends early. Was it cut short, or is a JSONL record spread over lines?"
        elif place:
            # The parser counts columns in bytes.
            written = text.split("\n", line)[line - 1].encode()
            remedy = paste_remedy(written[max(int(place[3]) - 1, 0) :].decode(errors="ignore")) or remedy
        line += first_line - 1
        raise InputError(f"not valid JSON: {cause}", path=path, line=line, remedy=remedy) from None


def parse_model(text: str, model: type[M], path: AnyPath, first_line: int = 1) -> M:
    data = parse_json(text, path, first_line)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        line = first_line + _lines_before(text, error.errors()[0]["loc"])
        raise invalid(error, path, line) from None


def missing_path(path: AnyPath, what: str = "file", otherwise: str = "Check the path.") -> InputError:
    """Says that `path` does not exist, and names the nearest path that does."""
    nearest = _nearest_path(Path(path))
    return NoSuchPath(
        f"no such {what}", path=path, remedy=f"Did you mean {nearest}?" if nearest else otherwise
    )


def _nearest_path(path: Path) -> Path | None:
    found = Path()
    for part in Path(str(path).replace("\\", "/")).parts:
        if not os.path.exists(found / part):
            try:
                # Long names share long stems, so the allowance is a few characters and not a share.
                cutoff = max(0.7, 1 - 3 / len(part))
                near = get_close_matches(part, os.listdir(found), n=1, cutoff=cutoff)
            except (OSError, ValueError):
                return None
            if not near:
                return None
            part = near[0]
        found /= part
    return None if found == path else found


def _is_one_document(text: str) -> bool:
    """Read as JSONL, such a file would give a fault for each of its lines and name the cause in none."""
    try:
        return bool(re.match(r"\s*(\[|\{ *\n)", text)) and bool(from_json(text))
    except (ValueError, TypeError):
        return False


def _read_leniently(path: AnyPath, limit: int) -> str:
    """Bytes that are not UTF-8 come back as surrogates, so that one line's fault stays in that line."""
    raw = _read_bytes(path, limit)
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogateescape")
    except UnicodeDecodeError as error:
        cause = f"not {error.encoding} text: {error.reason}"
        raise InputError(cause, path=path, remedy="Save it as UTF-8.") from None
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if text.startswith(LFS_POINTER):
        raise InputError("a Git LFS pointer, not the file itself", path=path, remedy=LFS_REMEDY)
    return text


def _read_bytes(path: AnyPath, limit: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
            raise InputError(f"{kind}, not a file", path=path, remedy="Name a regular file.")
        if status.st_size > limit:
            cause = f"{status.st_size:,} bytes is over the limit of {limit:,} for this kind of file"
            raise InputError(cause, path=path, remedy="Check that it is the right file, or split it.")
        return Path(path).read_bytes()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise missing_path(path) from None
    except OSError as error:
        remedy = "Check the path and its permissions."
        raise InputError(f"cannot read it: {error.strerror}", path=path, remedy=remedy) from None


def _require_decoded(text: str, path: AnyPath, first_line: int) -> None:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        cause = f"byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8"
        raise InputError(cause, path=path, line=line, remedy="Save the file as UTF-8.")


def _lines_before(text: str, location: Sequence[int | str]) -> int:
    """Follows the keys of `location` through the text: the parser keeps no positions."""
    position, repeats = 0, 1
    for part in location:
        if isinstance(part, int):
            repeats = part + 1  # the items of a list have the same keys
            continue
        key = re.compile(rf'"{re.escape(part)}"\s*:')
        for _ in range(repeats):
            if found := key.search(text, position):
                position = found.start() + 1
        repeats = 1
    return text.count("\n", 0, position)
