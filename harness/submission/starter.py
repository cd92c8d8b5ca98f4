"""A first entry for any definition: correct as written, and ready to be made fast."""

import keyword
import os
import re
import textwrap
import unicodedata
from pathlib import Path

from harness.formats.config import About, Build, Config, config_text
from harness.formats.definition import Definition, TensorSpec
from harness.formats.errors import InputError
from harness.formats.solution import Language
from harness.formats.text import one_line
from harness.formats.writing import change_files, undone_on_failure
from harness.solutions.pack import CONFIG

_KERNEL = '''\
"""Your entry. It starts out as the reference: replace the body of `run` with your kernel.

Import your other files relatively, as below. Once packed, they are a package with a name of its own.
"""

from . import reference

{about}


def run(
{parameters}
):
    # Returns, in this order:
{outputs}
    # To be handed these as further arguments instead, set destination_passing_style = true in config.toml.
{call}
'''


def starter_files(definition: Definition, *, name: str, author: str, language: Language) -> dict[str, str]:
    config = Config(
        solution=About(name=name, definition=definition.name, author=author),
        build=Build(language=language, entry_point="kernel.py::run", destination_passing_style=False),
    )
    return {
        f"solution/{language}/kernel.py": _kernel(definition),
        f"solution/{language}/reference.py": definition.reference.rstrip("\n") + "\n",
        CONFIG: config_text(config),  # last, since it is what makes the folder an entry
    }


def write_new(folder: Path, files: dict[str, str]) -> None:
    """All the files or none. A source that is there as it would be written is no obstacle."""
    contents = {folder / name: text.encode() for name, text in files.items()}
    for path, content in contents.items():
        if path.name != CONFIG and path.is_file() and not path.is_symlink() and path.read_bytes() == content:
            continue
        obstacles = [path, *(parent for parent in path.parents if not parent.is_dir())]
        if taken := next(filter(os.path.lexists, obstacles), None):
            raise InputError(
                "this exists already, so nothing was written", path=taken, remedy="Name another folder."
            )
    with undone_on_failure() as undo:
        change_files(contents, undo)


def _kernel(definition: Definition) -> str:
    names: list[str] = []
    for given in definition.inputs:
        names.append(_identifier(given, taken=["reference", *names]))
    width = max(map(len, names), default=0) + 1
    axes = [
        f"{name} = {'varies' if axis.value is None else axis.value}" for name, axis in definition.axes.items()
    ]
    about = [*_wrap(definition.name), *_wrap(definition.description or ""), "", "Axes:"]
    about += [f"  {one_line(axis)}" for axis in axes]
    about += [f"Given: {one_line(constraint)}" for constraint in definition.constraints]
    parameters = zip(names, definition.inputs.values(), strict=True)
    call = f"    return reference.run({', '.join(names)})"
    if len(call) > 110:
        call = "    return reference.run(\n" + "".join(f"        {name},\n" for name in names) + "    )"
    return _KERNEL.format(
        about="\n".join(f"# {line}".rstrip() for line in about),
        parameters="\n".join(f"    {name + ',':<{width}}  # {_describe(spec)}" for name, spec in parameters),
        outputs="\n".join(
            f"    #   {one_line(name)}: {_describe(spec)}" for name, spec in definition.outputs.items()
        ),
        call=call,
    )


def _describe(spec: TensorSpec) -> str:
    shape = "a Python number," if spec.shape is None else f"[{', '.join(spec.shape)}]"
    return one_line(f"{shape} {spec.dtype}")


def _wrap(text: str) -> list[str]:
    return [one_line(line) for line in textwrap.wrap(text, 106)]


def _identifier(name: str, taken: list[str]) -> str:
    name = unicodedata.normalize("NFKC", name)  # as Python reads identifiers
    if not name.isidentifier():
        name = "_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    while keyword.iskeyword(name) or name == "__debug__" or name in taken:
        name += "_"
    return name
