"""CUDA kernels that compile for this GPU without the body that `#if __CUDA_ARCH__` gives the contest's."""

import functools
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness.languages import cache
from harness.languages.native import resources, toolchain
from harness.languages.other_gpu import built_libraries
from harness.schema.contest import CAPABILITY, TARGET
from harness.schema.failure import MissingTool
from harness.schema.solution import Solution

_MAY_ASK = re.compile(r"__CUDA_ARCH|NV_IF_|NV_DISPATCH_|\b(cute|cutlass)/")  # spares others two compilations
_FUNCTION = re.compile(
    r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{(.*?)^\}", re.DOTALL | re.MULTILINE
)
_ACCESSES = {
    "reads": re.compile(r"\s(ld\.(?!param|local|shared|const)|cp\.async\S*\.shared\S*\.global)"),
    "writes": re.compile(r"\s((st|atom|red)\.(?!param|local|shared)|cp\.\S*\.global\.shared|wmma\.store)"),
}
_VALUED = ("-o", "-MF", "-gencode", "--generate-code", "-arch", "--dependency-output")
_OF_THE_BUILD = (*_VALUED, "--generate-dependencies", "-MD", "-MMD", "--gpu-architecture")

_known: dict[tuple[str, tuple[int, int]], str | None] = {}  # a sweep asks on every workload


def guarded_kernel(solution: Solution, here: tuple[int, int]) -> str | None:
    """Evidence: a kernel that reads or writes global memory on the contest's GPU, and here does not."""
    if not any(_MAY_ASK.search(source.content) for source in solution.sources):
        return None
    if (solution.digest, here) not in _known:
        with tempfile.TemporaryDirectory(prefix="harness-build-") as scratch, suppress(MissingTool, OSError):
            found = (_left_out(command, here, scratch) for command in _commands(solution, Path(scratch)))
            _known[solution.digest, here] = next(filter(None, found), None)
    return _known.get((solution.digest, here))


def _commands(solution: Solution, scratch: Path) -> Iterator[list[str]]:
    """nvcc's, for each CUDA file: an entry's own, or those of the extensions that a Python entry built."""
    if solution.spec.language in ("cpp", "cuda"):
        root = cache.write_sources(solution, scratch / "sources")
        nvcc = [str(toolchain.cuda_home() / "bin" / "nvcc"), f"-I{root}", *resources.compiler_flags(solution)]
        yield from ([*nvcc, str(root / s.path)] for s in solution.sources if s.path.endswith(".cu"))
        return
    toolchain.reach_own_tools()
    for folder in (path.parent for path in built_libraries() if path.with_name("build.ninja").exists()):
        listed = subprocess.run(["ninja", "-C", folder, "-t", "compdb"], capture_output=True, text=True)
        steps = json.loads(listed.stdout) if not listed.returncode else []
        yield from (shlex.split(step["command"]) for step in steps if step["file"].endswith(".cu"))


def _left_out(command: Sequence[str], here: tuple[int, int], scratch: str) -> str | None:
    words = [
        word
        for before, word in zip(["", *command], command, strict=False)
        if before not in _VALUED and not word.startswith(_OF_THE_BUILD) and word != "-c"
    ]
    specific = any(re.search(r"(sm|compute)_\d+a\b", word) for word in command)

    def accesses(major: int, minor: int) -> dict[str, set[str]]:
        ptx = Path(scratch) / f"{major}{minor}.ptx"
        target = f"-arch=compute_{major}{minor}{'a' * (specific and major >= 9)}"
        done = subprocess.run([*words, "-ptx", target, "-o", ptx], capture_output=True)
        return {} if done.returncode else _kernel_accesses(ptx.read_text(errors="replace"))

    local, contest = accesses(*here), accesses(*CAPABILITY)
    for kernel in sorted(local.keys() & contest.keys()):
        if missing := contest[kernel] - local[kernel]:
            return (
                f"{resources.demangled(kernel)} {' and '.join(sorted(missing))} memory when it is compiled "
                f"for {TARGET}, but here the preprocessor leaves that out."
            )
    return None


def _kernel_accesses(ptx: str) -> dict[str, set[str]]:
    functions = _FUNCTION.findall(ptx)
    bodies = {name: body for _, name, body in functions}

    @functools.cache
    def callees(name: str) -> set[str]:
        return set(re.findall(r"[\w$]+", bodies[name])) & bodies.keys()

    def accesses(kernel: str) -> set[str]:
        reached = {kernel}
        while more := set().union(*map(callees, reached)) - reached:
            reached |= more
        return {
            kind for kind, pattern in _ACCESSES.items() if any(pattern.search(bodies[f]) for f in reached)
        }

    return {name: accesses(name) for kind, name, _ in functions if kind == "entry"}
