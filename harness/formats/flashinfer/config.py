"""`config.toml`, which names an entry and says how to build it."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import AliasChoices, Field, ValidationError, field_validator

from harness.files.reading import read_text
from harness.schema.errors import InputError, paste_remedy, suggest
from harness.schema.fields import FilePath, Model, Name
from harness.schema.solution import Binding, Language
from harness.schema.validation import invalid


class About(Model):
    name: Name
    definition: Name
    author: Name
    description: str | None = None
    license: str | None = Field(default=None, validation_alias=AliasChoices("license", "licence"))


class BuildTable(Model):
    language: Language
    entry_point: FilePath  # "file::symbol"; real entries also give the symbol alone
    destination_passing_style: bool = True
    binding: Binding | None = None
    source_dir: FilePath | None = None  # under solution/; the language by default
    flatten: bool = False  # pack only what the entry file needs, moved into one folder
    target_hardware: list[Name] = Field(default=["cuda"], min_length=1)
    dependencies: list[Name] = Field(default_factory=list)

    @field_validator("target_hardware", "dependencies", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Config(Model):
    solution: About
    build: BuildTable


class ConfigFile:
    """A config with its text, so that later faults can name their line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path, limit=2**20)
        self._tables = _parse(self._text, path)
        try:
            self.config = Config.model_validate(self._tables)
        except ValidationError as error:
            raise invalid(error, path, self._line(error.errors()[0]["loc"])) from None

    def error(self, table: str, key: str, cause: str, remedy: str) -> InputError:
        return InputError(cause, path=self.path, line=self._line((table, key)), remedy=remedy)

    def ignored_keys(self) -> Iterator[InputError]:
        """Keys with no effect. A misspelt or misplaced one would otherwise leave its default in force."""
        known = {"solution": [*About.model_fields, "licence"], "build": list(BuildTable.model_fields)}
        for table, other in (("solution", "build"), ("build", "solution")):
            for key in self._tables[table]:
                if key not in known[table]:
                    remedy = f"Move it to [{other}]." if key in known[other] else suggest(key, known[table])
                    yield self.error(table, key, f'"{key}" has no effect under [{table}]', remedy)

    def _line(self, location: Sequence[int | str]) -> int | None:
        """The key's line, or else its table's: the parser keeps no positions."""
        found, inside = None, False
        key = re.escape(str(location[1])) if len(location) > 1 else None
        for number, line in enumerate(self._text.split("\n"), 1):
            if header := re.match(r"\s*\[\s*([\w.-]+)\s*\]", line):
                inside = header[1] == location[0]
                found = number if inside else found
            elif inside and key and re.match(rf"""\s*["']?{key}["']?\s*=""", line):
                return number
        return found


def config_text(config: Config) -> str:
    unused = {key for key in ("dependencies", "flatten") if not getattr(config.build, key)}
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude={"build": unused}))


def _parse(text: str, path: Path) -> dict[str, Any]:
    if not text.strip():
        raise InputError("the file is empty", path=path, remedy="`harness init` writes one to start from.")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError("not valid TOML: nested too deeply", path=path, remedy="Write it again.") from None
    except ValueError as error:
        place = re.fullmatch(r"(.*) \(at line (\d+), column (\d+)\)", str(error), re.DOTALL)
        rest = text.split("\n")[int(place[2]) - 1][int(place[3]) - 1 :] if place else ""
        raise InputError(
            f"not valid TOML: {place[1]} at column {place[3]}" if place else f"not valid TOML: {error}",
            path=path,
            line=int(place[2]) if place else text.rstrip().count("\n") + 1,
            remedy=paste_remedy(rest)
            or 'Write each setting once, as key = "text" or key = true, with "/" in paths.',
        ) from None
