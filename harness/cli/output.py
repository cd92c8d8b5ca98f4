"""Where the commands print and write."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import click

from harness.formats.errors import refused_by_system
from harness.formats.text import printable
from harness.model.problem import Problem

_INPUT_SUFFIXES = (".py", ".toml", ".json", ".jsonl", ".lock")
_FORMATS = {"json": "Print one JSON object.", "csv": "Print CSV.", "markdown": "Print Markdown."}


class ReportFile(click.Path):
    """A file to write a report to. Left without its value, such an option takes the SOLUTION after it."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if os.path.isfile(value) and Path(value).suffix.lower() in _INPUT_SUFFIXES:
            self.fail(f"the report would overwrite {printable(str(value))}. Name another file.", param, ctx)
        return super().convert(value, param, ctx)


def format_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """--json, --csv and --markdown, which arrive together as `form`."""

    def choose(context: click.Context, option: click.Parameter, given: bool) -> None:
        if given and context.params.get("form"):
            raise click.UsageError("Give only one of --json, --csv and --markdown.")
        context.params["form"] = option.name if given else context.params.get("form")

    for name, text in reversed(_FORMATS.items()):
        command = click.option(f"--{name}", is_flag=True, expose_value=False, callback=choose, help=text)(
            command
        )
    return command


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def warn(*problems: Problem | str, label: str = "warning") -> None:
    for problem in problems:
        say(f"{label}: {problem}", err=True)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The old file stays whole until the new one is."""
    if path.exists() and not path.is_file():  # a pipe or a terminal; for a folder, `open` says so
        with open(path, "w", encoding="utf-8", newline="\n") as stream:
            yield stream
        return
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=target.parent, prefix=".harness-")
    except OSError as error:
        raise refused_by_system(error, path) from None
    with scratch as folder:
        with open(Path(folder, "new"), "w", encoding="utf-8", newline="\n") as stream:
            yield stream
        os.replace(stream.name, target)
