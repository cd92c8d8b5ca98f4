"""Starting an entry."""

import re
from pathlib import Path

from harness.commands.init import Init
from harness.commands.init.starter import starter_files, write_new
from harness.engine.engine import Engine
from harness.files.git import ask
from harness.files.text import encodable, shell_command
from harness.render.report import Report
from harness.schema.contest import CONTEST_KERNELS, TRACK_NAMES
from harness.solutions.entry import as_argument, login_name
from harness.solutions.resolve import unknown_definition


def init(engine: Engine, options: Init) -> Report:
    dataset, name = engine.dataset(options.dataset), options.definition
    if name not in dataset.definitions and name in (*TRACK_NAMES, *CONTEST_KERNELS):
        raise unknown_definition(name, dataset)
    definition = dataset.definition(name)
    author = encodable(options.author.strip() or ask(Path(), "config", "user.name") or login_name())
    title = encodable(options.name.strip() or re.sub(r"[^\w.-]+", "-", f"{author.lower()}-{name}"))
    folder = Path(options.folder or re.sub(r"[^\w-]|^-", "_", name)[:200])
    files = starter_files(definition, name=title, author=author, language=options.language)
    write_new(folder, files)
    command = [
        "harness",
        "evaluate",
        as_argument(folder),
        *(["--dataset", dataset.spec] if options.dataset else []),
    ]
    lines = [*(f"wrote {folder / file}" for file in sorted(files)), f"Next: {shell_command(command)}"]
    return Report(lambda: lines, dict)
