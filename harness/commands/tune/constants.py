"""The constants of a solution's sources: where each is set, and the same sources with other values."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.dataset.notation import require_no_thousands
from harness.files.writing import edit_file, undone_on_failure
from harness.schema import python_source
from harness.schema.errors import InputError, suggest
from harness.schema.solution import Solution
from harness.solutions.entry import Entry

_FORM = "Write --param NAME=V1,V2,..., such as BLOCK=64,128. A value is a number, a name or a Python literal."
_C_CONSTANT = re.compile(
    r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+([^\s\\](?:[^\n\\]*[^\s\\])?)[ \t]*$"
    r"|(?:\bconstexpr\b[^\n;=(){}]*?\b|(?<=[\w)]),[ \t]*)"
    r"(\w+)[ \t]*=[ \t]*([^\s;,](?:[^\n;,]*[^\s;,])?)(?=[ \t]*[;,])",
    re.MULTILINE,
)
_C_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_WORD = re.compile(r"[-+]?\w[\w.:]*(?:(?<=[eE])[-+]\w+)?", re.ASCII)


@dataclass(frozen=True)
class Constant:
    name: str
    path: str
    line: int  # from 1
    column: int
    value: str  # as it is written


def parse_params(given: Sequence[str]) -> dict[str, list[str]]:
    """NAME or FILE:NAME -> its values, as source text."""
    params: dict[str, list[str]] = {}
    for text in given:
        name, _, listed = text.partition("=")
        values = [value.strip() for value in re.split(r""",(?![^()\[\]]*[)\]])""", listed)]
        if not name.strip() or not all(map(_is_value, values)):
            raise InputError(f'cannot read the parameter "{text}"', remedy=_FORM)
        require_no_thousands(f'--param "{text[:200]}"', values)
        params[name.strip()] = list(dict.fromkeys([*params.get(name.strip(), ()), *values]))
    if not params:
        raise InputError("there is nothing to vary", remedy=_FORM)
    return params


def as_json(value: str) -> object:
    with suppress(ValueError, SyntaxError):
        if isinstance(literal := ast.literal_eval(value), int | float | str | None):
            return literal
    return {"true": True, "false": False}.get(value, value)


def find(entry: Entry, name: str) -> Constant:
    file, _, bare = name.rpartition(":")
    known = [found for path, text in entry.solution.contents.items() for found in _constants(path, text)]
    found = [constant for constant in known if constant.name == bare and file in ("", constant.path)]
    if not found:
        names = list(dict.fromkeys(constant.name for constant in known))
        listed = f"It has {', '.join(names[:30])}." if names else "Set it at the top of a file: NAME = 64."
        cause = f'"{name}" is no module-level constant, #define or constexpr of this solution'
        raise InputError(cause, path=entry.argument, remedy=suggest(bare, set(names) - {bare}, listed))
    if len(found) > 1:
        places = ", ".join(f"{constant.path}:{constant.line}" for constant in found)
        remedy = f"Set it once, or name its file: {found[0].path}:{bare}."
        raise InputError(f'"{name}" is set in several places: {places}', path=entry.argument, remedy=remedy)
    return found[0]


def varied(solution: Solution, values: Mapping[Constant, str]) -> Solution:
    sources = [s.model_copy(update={"content": _edited(s.path, s.content, values)}) for s in solution.sources]
    return solution.model_copy(update={"sources": sources})


def require_writable(entry: Entry) -> None:
    if not entry.source_folder or entry.argument.partition(":")[0] == "bundled":
        remedy = "Name its folder, .toml or .py file, or leave out --write."
        raise InputError("--write needs the solution's own source files", path=entry.argument, remedy=remedy)


def write(entry: Entry, values: Mapping[Constant, str]) -> list[Path]:
    """Every other byte stays as it is: the encoding, a byte order mark, the line endings."""
    changes = {}
    for path in dict.fromkeys(constant.path for constant in values):
        raw = (file := Path(entry.place(path))).read_bytes()
        encoding = json.detect_encoding(raw)
        text = _edited(path, raw.decode(encoding, "surrogateescape"), values)
        changes[file] = text.encode(encoding, "surrogateescape")
    with undone_on_failure() as undo:
        for file, content in changes.items():
            edit_file(file, content, undo)
    return list(changes)


def _edited(path: str, text: str, values: Mapping[Constant, str]) -> str:
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", text)
    for constant in sorted((c for c in values if c.path == path), key=lambda c: -c.column):
        line = "".join(lines[constant.line - 1 : constant.line])
        start, end = constant.column, constant.column + len(constant.value)
        if line[start:end] != constant.value:
            cause = f"{constant.name} is no longer where it was, so nothing was written"
            raise InputError(cause, path=path, line=constant.line, remedy="Tune it again.")
        lines[constant.line - 1] = line[:start] + values[constant] + line[end:]
    return "".join(lines)


def _constants(path: str, text: str) -> Iterator[Constant]:
    """C++ counts inside Python too, which may hold it as a string."""
    if path.lower().endswith(".py"):
        yield from _python_constants(path, text)
    bare = _C_COMMENT.sub(lambda comment: re.sub(r"[^\n]", " ", comment[0]), text)
    for found in _C_CONSTANT.finditer(bare):
        group = 2 if found[1] else 4
        start = found.start(group)
        begins = bare.rfind("\n", 0, start) + 1
        is_declared = re.search(
            r"\bconstexpr\b(?![ \t]*[=(,)])[^;(){}]*$", bare[begins : found.start(group - 1)]
        )
        if found[1] or is_declared:
            yield Constant(
                found[group - 1], path, bare.count("\n", 0, start) + 1, start - begins, found[group]
            )


def _python_constants(path: str, text: str) -> Iterator[Constant]:
    statements: list[ast.AST] = []
    with suppress(ValueError):  # a run will report it
        statements = list(ast.iter_child_nodes(python_source.parse(text)))
    lines = text.split("\n")
    for node in statements:
        pairs: list[tuple[ast.expr, ast.expr | None]] = []
        if isinstance(node, ast.AnnAssign):
            pairs = [(node.target, node.value)]
        elif isinstance(node, ast.Assign) and len(node.targets) == 1:
            target, whole = node.targets[0], node.value
            unpacked = isinstance(target, ast.Tuple) and isinstance(whole, ast.Tuple)
            pairs = list(zip(target.elts, whole.elts, strict=False)) if unpacked else [(target, whole)]  # type: ignore[attr-defined]
        for name, value in pairs:
            if isinstance(value, ast.Call) and ast.unparse(value.func).endswith("constexpr") and value.args:
                value = value.args[0]
            if isinstance(name, ast.Name) and value and value.lineno == value.end_lineno:
                line = lines[value.lineno - 1].encode()  # the parser counts bytes
                written = line[value.col_offset : value.end_col_offset].decode()
                yield Constant(name.id, path, value.lineno, len(line[: value.col_offset].decode()), written)


def _is_value(text: str) -> bool:
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        ast.literal_eval(text)
        return text.isprintable() and "#" not in text
    return bool(_WORD.fullmatch(text))
