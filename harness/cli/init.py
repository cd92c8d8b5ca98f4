"""`harness init`."""

import re
import shlex
from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import say
from harness.dataset.load import open_dataset
from harness.formats.solution import Language
from harness.formats.text import encodable
from harness.solutions.entry import login_name
from harness.solutions.git import ask
from harness.solutions.resolve import CONTEST_KERNELS, TRACK_NAMES, unknown_definition
from harness.submission.starter import starter_files, write_new


@click.command("init")
@click.argument("definition_name", metavar="DEFINITION")
@click.argument("folder", type=click.Path(path_type=Path), required=False)
@options.dataset
@click.option("--name", help="The solution's name.  [default: AUTHOR-DEFINITION]")
@click.option("--author", help="Your team.  [default: git's user.name]")
@click.option("--language", type=click.Choice(["triton", "python"]), default="triton", show_default=True)
def command(
    definition_name: str,
    folder: Path | None,
    dataset: str | None,
    name: str | None,
    author: str | None,
    language: Language,
) -> None:
    """Write a starter entry for DEFINITION into FOLDER (default: ./DEFINITION).

    It is laid out as the contest's starter kit is, and passes `harness evaluate` as written.
    No file is ever overwritten.
    """
    data = open_dataset(dataset)
    if definition_name not in data.definitions and definition_name in (*TRACK_NAMES, *CONTEST_KERNELS):
        raise unknown_definition(definition_name, data)
    definition = data.definition(definition_name)
    author = encodable((author or "").strip() or ask(Path(), "config", "user.name") or login_name())
    name = encodable((name or "").strip() or re.sub(r"[^\w.-]+", "-", f"{author.lower()}-{definition.name}"))
    folder = folder or Path(re.sub(r"[^\w-]|^-", "_", definition.name)[:200])
    files = starter_files(definition, name=name, author=author, language=language)
    write_new(folder, files)
    for file in files:
        say(f"wrote {folder / file}")
    chosen = [] if dataset is None else ["--dataset", data.spec]
    say(f"Next: {shlex.join(['harness', 'evaluate', str(folder), *chosen])}")
