"""Compiles the Triton kernels that a call launches for GPUs that need not be present."""

import functools
import io
import re
import signal
import subprocess
import tempfile
import types
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.errors import PTXASError
from triton.runtime.jit import create_function_from_signature

from harness.languages.forks import Died, in_forks
from harness.languages.triton import autotuning, journal
from harness.languages.triton.interpreter.jit_functions import JitFunctions
from harness.languages.triton.journal import KernelLaunch
from harness.languages.triton.triton_api import missing_api
from harness.schema.contest import TARGET
from harness.schema.failure import Failure
from harness.schema.targets import SHARED_KIB, TARGETS

_TENSOR_MEMORY_COLUMNS = 512
_MOST_WARPS = 32


@dataclass(frozen=True)
class _Outcome:
    row: dict[str, Any]
    skipped: bool = False  # an autotuner would pass over its error
    remedy: str | None = None  # if the error lies with the installed Triton


_outcomes: dict[Hashable, _Outcome] = {}  # of earlier workloads too; Triton's cache serves other processes


def compile_choices(
    choices: Sequence[list[KernelLaunch]], targets: list[str], *, resources: bool
) -> dict[str, Any]:
    """The fields of `Compiled`. Registers and spills cost another run of the assembler."""
    pairs = [(choice, target) for choice in choices for target in targets]
    with ExitStack() as stack:
        jitted = JitFunctions(stack)
        work: dict[Hashable, Callable[[], _Outcome]] = {}
        keys = [
            [_plan(launch, target, resources, jitted, work) for launch in choice] for choice, target in pairs
        ]
        for key, outcome in zip(work, in_forks(list(work.values())), strict=True):
            if not isinstance(outcome, Died):
                _outcomes[key] = outcome
            elif outcome.status == -signal.SIGKILL:
                for unfinished in work:
                    del _outcomes[unfinished]
                raise Failure("out-of-memory", "Triton's compiler was killed; try --no-compile", "error")
    faults: list[_Outcome] = []
    for (choice, target), among in zip(pairs, keys, strict=True):
        outcomes = [_outcomes[key] for key in among]
        failed = [outcome for outcome in outcomes if outcome.row["error"]]
        faults += [outcome for outcome in failed if not outcome.skipped or len(failed) == len(outcomes)]
        for launch, outcome in zip(choice, outcomes, strict=True):
            if outcome.skipped and target == TARGET:
                journal.current.unusable.add((id(launch.config), id(launch.kernel)))
    return {
        "kernels": [_outcomes[key].row for key in dict.fromkeys(key for among in keys for key in among)],
        "faults": [outcome.row for outcome in faults],
        "missing_api": next((outcome.remedy for outcome in faults if outcome.remedy), None),
    }


def error_for(source: ASTSource, options: Any, target: str) -> str | None:
    """Why a kernel that a solution compiled itself would not compile for `target`, or not fit it."""
    gpu = _gpu(target)
    chosen = {name: getattr(options, name) for name in ("num_warps", "num_stages", "num_ctas", "maxnreg")}
    work = functools.partial(_compile, source, gpu, make_backend(gpu).parse_options(chosen), {}, False)
    (outcome,) = in_forks([work])
    return "Triton's compiler crashed" if isinstance(outcome, Died) else outcome.row["error"]


def _plan(
    launch: KernelLaunch, target: str, resources: bool, jitted: JitFunctions, work: dict[Hashable, Any]
) -> Hashable:
    """The key of its outcome. If that is not known, the work to find it is added."""
    row = {"kernel": launch.kernel.__name__, "target": target, "constants": {}}
    row |= dict.fromkeys(("num_warps", "registers", "spill_bytes", "shared_bytes", "error"))
    try:
        gpu = _gpu(target)
        source, options = _specialise(launch, gpu, jitted)
        row |= {"num_warps": options.num_warps, "constants": _constants(source)}
        key = (
            launch.kernel.fn,
            target,
            resources,
            f"{source.signature} {source.constants} {source.attrs} {options}",
        )
    except Exception as error:
        key = launch.kernel.fn, target, resources, _describe(error)
        _outcomes[key] = _Outcome(row | {"error": key[-1]}, remedy=missing_api(error))
    if key not in _outcomes:
        _outcomes[key] = _Outcome(row | {"error": "Triton's compiler crashed; see the log"})
        work[key] = functools.partial(_compile, source, gpu, options, row, resources)
    return key


def _compile(
    source: ASTSource, gpu: GPUTarget, options: Any, row: dict[str, Any], resources: bool
) -> _Outcome:
    """In a fork, since LLVM ends the process on an instruction that the target lacks."""
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: gpu))  # for target_info
    triton.runtime.cache.triton_key = _installation  # its own hashes all of Triton, which takes a second
    try:
        with redirect_stdout(io.StringIO()):  # where ptxas fails, Triton prints the whole PTX
            compiled = _assemble(source, gpu, options, optimised=resources)
        row = row | {"shared_bytes": compiled.metadata.shared, "error": _too_large(compiled.metadata, gpu)}
        return _Outcome(row | (_registers(compiled, gpu) if resources else {}), skipped=bool(row["error"]))
    except OSError as error:
        return _Outcome(row | {"error": str(error)}, remedy=f"Triton's compiler cannot work here: {error}")
    except Exception as error:
        return _Outcome(
            row | {"error": _describe(error)}, isinstance(error, autotuning.SKIPPED), missing_api(error)
        )


def _assemble(source: ASTSource, gpu: GPUTarget, options: Any, *, optimised: bool) -> Any:
    """Optimising is most of the assembler's time, and matters only to its report or if it then fails."""
    if not optimised:
        with suppress(PTXASError):
            return triton.compile(source, gpu, vars(options) | {"ptx_options": "--opt-level 0"})
    return triton.compile(source, gpu, vars(options))


def _installation() -> str:
    library = Path(triton._C.libtriton.__file__)
    return f"{triton.__version__} {library} {library.stat().st_size} {library.stat().st_mtime_ns}"


def _gpu(target: str) -> GPUTarget:
    match = re.fullmatch(r"sm_(\d+)a?", target)
    if not match or int(match[1]) not in SHARED_KIB:  # LLVM aborts the process on a target it does not know
        raise ValueError(f"unknown target {target}; use one of {', '.join(TARGETS)}")
    return GPUTarget("cuda", int(match[1]), 32)


def _specialise(launch: KernelLaunch, gpu: GPUTarget, jitted: JitFunctions) -> tuple[ASTSource, Any]:
    """What a launch on that GPU would hand to the compiler."""
    kernel, backend = jitted.of(launch.kernel), make_backend(gpu)
    kwargs = {
        "debug": bool(kernel.debug),
        **{name: jitted.of(value) for name, value in launch.kwargs.items()},
    }
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialisation = kernel._pack_args(
        backend, kwargs, *bind(*map(jitted.of, launch.args), **kwargs)
    )
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        return GluonASTSource(kernel, *specialisation), options
    return ASTSource(kernel, *specialisation), options


def _constants(source: ASTSource) -> dict[str, Any]:
    values = {p.name: source.constants.get((p.num,)) for p in source.fn.params if p.is_constexpr}
    return {
        name: value if isinstance(value, int | str | None) else str(value) for name, value in values.items()
    }


def _too_large(metadata: Any, gpu: GPUTarget) -> str | None:
    shared, limit = metadata.shared, SHARED_KIB[gpu.arch] * 1024
    if shared > limit:
        return f"needs {shared} bytes of shared memory, and the limit is {limit}; reduce blocks or num_stages"
    if (columns := getattr(metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        return f"needs {columns} columns of tensor memory, and the limit is {_TENSOR_MEMORY_COLUMNS}"
    if metadata.num_warps > _MOST_WARPS:
        return f"needs {metadata.num_warps} warps, and the limit is {_MOST_WARPS}"
    return None


def _registers(compiled: Any, gpu: GPUTarget) -> dict[str, Any]:
    report = _assembler_report(compiled.asm["ptx"], gpu)
    return {
        "registers": max(map(int, re.findall(r"Used (\d+) registers", report))),
        "spill_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
    }


def _assembler_report(ptx: str, gpu: GPUTarget) -> str:
    """Triton drops the assembler's report, and learns register counts only by loading onto a GPU."""
    architecture = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [get_ptxas(gpu.arch).path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def _describe(error: BaseException) -> str:
    """The innermost error: Triton wraps it once for each function on the way there."""
    while error.__cause__ is not None and isinstance(error, triton.CompilationError):
        if not isinstance(error.__cause__, triton.CompilationError):
            return f"{error}\n{error.__cause__}".strip()[-2000:]
        error = error.__cause__
    return (str(error).strip() or type(error).__name__)[-2000:]
