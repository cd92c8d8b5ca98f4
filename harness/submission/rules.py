"""The contest's rules for an entry's sources, as far as reading them can tell."""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath

from harness.formats import python_source
from harness.formats.definition import Definition
from harness.model.problem import Problem
from harness.solutions import syntax
from harness.solutions.entry import Entry

# The rules name flashinfer, deep_gemm "or similar": libraries of ready-made kernels.
KERNEL_LIBRARIES = frozenset(
    """flashinfer flashinfer_cubin flashinfer_jit_cache deep_gemm deepgemm fla flash_attn flash_attn_interface
    flash_mla flash_kda sgl_kernel sglang vllm xformers tensorrt_llm transformer_engine liger_kernel mamba_ssm
    causal_conv1d""".split()  # noqa: SIM905
)
_NETWORK = re.compile(
    r"(socket|requests|httpx|aiohttp|urllib3|urllib\.request|http\.client|ftplib|huggingface_hub)(\.|$)"
)
_BINARY = re.compile(r"\.(cubin|fatbin|so(\.\d+)*|o|a|dll|dylib|pyd)$", re.IGNORECASE)
# The start of an ELF file (a cubin is one) or a fatbin: in base64, in hex, escaped, or as an array of bytes.
_EMBEDDED_BINARY = re.compile(
    r"f0VMRg[A-Za-z0-9+/]{8}|UO1VugEA|(?i:7f454c460[12]|50ed55ba01|\\x7fELF\\x0[12]|\\x7f\\x45\\x4c\\x46"
    r"|0x7f,\s*0x45,\s*0x4c,\s*0x46|\b127,\s*69,\s*76,\s*70\b)"
)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.MULTILINE)
_OURS = ("harness", "harness_kernels", "gdn_kernels", "solution")
_ALWAYS_INSTALLED = sys.stdlib_module_names | {
    "torch",
    "triton",
    "numpy",
    "tvm_ffi",
    "tilelang",
    "cutlass",
    "cuda",
}


def check_entry(entry: Entry, definition: Definition | None) -> Iterator[Problem]:
    for name, _ in entry.left_out:
        if _BINARY.search(name):
            remedy = "Remove it from the source folder, and compile from source when the entry runs."
            yield _at("prebuilt-binary", entry, name, None, "prebuilt binaries are forbidden", remedy)
    for source in entry.solution.sources:
        if found := _EMBEDDED_BINARY.search(source.content):
            cause, remedy = (
                "this embeds a prebuilt binary, which is forbidden",
                "Compile it from source instead.",
            )
            yield _at("prebuilt-binary", entry, source.path, _line(found), cause, remedy)
        yield from _check_includes(entry, source.path, source.content)
        if source.path.lower().endswith(".py") and entry.solution.spec.language not in ("cpp", "cuda"):
            yield from _check_python(entry, source.path, source.content)
    if definition:
        yield from _check_signature(entry, definition)


def _check_includes(entry: Entry, path: str, content: str) -> Iterator[Problem]:
    left_out = dict(entry.left_out)
    for found in _INCLUDE.finditer(content):
        places = [
            posixpath.normpath(posixpath.join(base, found[1])) for base in (posixpath.dirname(path), "")
        ]
        if any(source.path in places for source in entry.solution.sources):
            continue
        if (library := found[1].partition("/")[0]) in KERNEL_LIBRARIES:
            yield _forbidden(entry, path, _line(found), library)
        elif reason := next((left_out[place] for place in places if place in left_out), None):
            cause = f'"{found[1]}" is included but not packed: {reason}'
            remedy = "Keep it at the top of the source folder, with a suffix such as .cuh or .h."
            yield _at("broken-import", entry, path, _line(found), cause, remedy)


def _check_python(entry: Entry, path: str, content: str) -> Iterator[Problem]:
    try:
        python_source.parse(content)
    except ValueError as error:
        yield _at("syntax", entry, path, None, str(error), "Mend it, or move it out of the entry.")
    for found in syntax.imports(content):
        dotted = [found.module, *(f"{found.module}.{name}" for name in found.names)]
        if found.level:
            yield from _check_relative_import(entry, path, found)
        elif found.package in KERNEL_LIBRARIES:
            yield _forbidden(entry, path, found.line, found.module)
        elif any(_NETWORK.match(name) for name in dotted):
            cause = f"{found.module} is for using the network, which is forbidden"
            yield _at("network", entry, path, found.line, cause, "Remove the import.")
        elif found.package not in _ALWAYS_INSTALLED:
            yield from _check_absolute_import(entry, path, found)


def _check_absolute_import(entry: Entry, path: str, found: syntax.Import) -> Iterator[Problem]:
    sources = entry.solution.sources
    files = [PurePosixPath(name) for name in (*(source.path for source in sources), *dict(entry.left_out))]
    own = {part.removesuffix(".py") for file in files if file.suffix == ".py" for part in file.parts}
    if found.package in own:
        statement = f"from .{found.module} import ..." if found.names else f"from . import {found.package}"
        remedy = f"The sources become a package with a name of its own, so write `{statement}`."
        # A fallback, or a folder put on the search path, may make it work: the evaluation will tell.
        fatal = not found.guarded and not any("sys.path" in source.content for source in sources)
    elif found.package in _OURS or _lies_nearby(entry, found.package or ""):
        remedy = (
            "The judge has only the packed sources. Copy what you need among them, and import it relatively."
        )
        fatal = not found.guarded
    else:
        return
    cause = f"the import of {found.module} {'breaks' if fatal else 'may break'} once the entry is packed"
    yield _at("broken-import", entry, path, found.line, cause, remedy, fatal=fatal)


def _lies_nearby(entry: Entry, package: str) -> bool:
    """Such a module imports on the author's machine, from the entry's folder, and nowhere else."""
    if entry.source_folder is None:
        return False
    folders = [
        entry.source_folder,
        *([entry.config.path.parent, entry.source_folder.parent] if entry.config else []),
    ]
    files = (f"{package}.py", f"{package}/__init__.py")
    return package.isidentifier() and any((folder / file).is_file() for folder in folders for file in files)


def _check_relative_import(entry: Entry, path: str, found: syntax.Import) -> Iterator[Problem]:
    contents = {source.path: source.content for source in entry.solution.sources}

    def is_packed(module: PurePosixPath) -> bool:
        return not module.name or any(
            name == f"{module}.py" or name.startswith(f"{module}/") for name in contents
        )

    target = found.target(path)
    if target is None:
        cause, remedy = "this import leaves the source folder", "Move what it needs into that folder."
    else:
        missing = [] if is_packed(target) else [target]
        if (
            not missing and f"{target}.py" not in contents
        ):  # a package: each name is a module, or is set in it
            defined = syntax.defined_names(contents.get(str(target / "__init__.py"), ""))
            unset = (
                [] if defined & {"*", "__getattr__"} else [n for n in found.names if n not in {*defined, "*"}]
            )
            missing = [target / name for name in unset if not is_packed(target / name)]
        if not missing:
            return
        reasons = (
            why for name, why in entry.left_out if name.startswith((f"{missing[0]}.py", f"{missing[0]}/"))
        )
        cause = f"{missing[0]} is imported but not packed: {next(reasons, 'there is no such source')}"
        remedy = "Keep it at the top of the source folder, in a .py file that is not empty."
    yield _at("broken-import", entry, path, found.line, cause, remedy, fatal=not found.guarded)


def _check_signature(entry: Entry, definition: Definition) -> Iterator[Problem]:
    solution = entry.solution
    content = next(source.content for source in solution.sources if source.path == solution.entry_file)
    node = syntax.function(content, solution.entry_symbol) if solution.entry_file.endswith(".py") else None
    if node is None or node.decorator_list:  # a decorator may change the signature
        return
    styles = {False: list(definition.inputs), True: [*definition.inputs, *definition.outputs]}
    style = solution.spec.destination_passing_style
    fewest, most = syntax.arity(node)
    if not fewest <= len(styles[style]) <= most:
        cause = f"{node.name} cannot be called as {node.name}({', '.join(styles[style])})"
        switch = f"Set destination_passing_style = {str(not style).lower()} under [build]."
        remedy = (
            switch if fewest <= len(styles[not style]) <= most else "Give it those parameters, in that order."
        )
        yield _at("signature", entry, solution.entry_file, node.lineno, cause, remedy)


def _forbidden(entry: Entry, path: str, line: int, library: str) -> Problem:
    cause = f"{library} is a kernel library, and calls into one are forbidden"
    return _at("forbidden-library", entry, path, line, cause, "Write the kernel in the entry's own sources.")


def _at(
    code: str, entry: Entry, path: str, line: int | None, cause: str, remedy: str, *, fatal: bool = True
) -> Problem:
    place = entry.source_folder / path if entry.source_folder else f"{entry.argument}, {path}"
    return Problem(code, cause, remedy, severity="error" if fatal else "warning").at(place, line)


def _line(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1
