"""Compiles the Triton kernels that a call launches for GPUs that need not be present."""

import functools
import inspect
import io
import re
import subprocess
import tempfile
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from harness.candidate.forks import Died, in_forks
from harness.candidate.interpreter import patch
from harness.process import frames

# The most that one block may have, by compute capability. The compiler does not check it; the launch does.
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class KernelLaunch:
    kernel: JITFunction | InterpretedFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class _Pointer:
    """All that a kernel is specialised on, without keeping the tensor alive."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


@contextmanager
def record_launches(*, execute: bool = True) -> Iterator[list[KernelLaunch]]:
    """Note every Triton launch in the block. With `execute` off, kernels are noted and not run."""
    patch()
    launches: list[KernelLaunch] = []

    def noting(run: Any) -> Any:
        def noted_run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if not warmup:
                kept = {name: _weightless(value) for name, value in kwargs.items()}
                launches.append(KernelLaunch(kernel, tuple(map(_weightless, args)), kept))
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs) if execute or warmup else None

        return noted_run

    with ExitStack() as stack:
        for kind in (JITFunction, InterpretedFunction):
            stack.enter_context(mock.patch.object(kind, "run", noting(kind.run)))
        yield launches


def failed_launch(error: BaseException) -> KernelLaunch | None:
    """The launch that raised `error`."""
    for link in frames.causes(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if frame.f_globals.get("__name__") == JITFunction.__module__ and frame.f_code.co_name == "run":
                held = frame.f_locals
                return KernelLaunch(held["self"], held["args"], held["kwargs"])
    return None


def _weightless(value: Any) -> Any:
    if isinstance(value, tuple):  # a kernel may take its tensors in groups, named or not
        return getattr(value, "_make", tuple)(map(_weightless, value))
    return _Pointer(value.dtype, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value


def compile_launches(launches: Iterable[KernelLaunch], targets: list[str]) -> list[dict[str, Any]]:
    """One JSON-ready row per distinct compiled kernel and target, such as "sm_90"."""
    rows: dict[str, dict[str, Any]] = {}
    work = {}
    with ExitStack() as stack:
        twins = _Twins(stack)
        for launch in launches:
            for target in targets:
                row = {"kernel": launch.kernel.__name__, "target": target, "constants": {}}
                row |= dict.fromkeys(("num_warps", "registers", "spill_bytes", "shared_bytes", "error"))
                key = f"{id(launch.kernel)} {target}"
                try:
                    gpu = _gpu(target)
                    source, options = _specialise(launch, gpu, twins)
                    key += f"{source.signature} {source.constants} {source.attrs} {options}"
                    if key not in rows:
                        row |= {"num_warps": options.num_warps, "constants": _constants(source)}
                        work[key] = functools.partial(_compile, source, gpu, options)
                except Exception as error:
                    row["error"] = _describe(error)
                rows.setdefault(key, row)
        for key, found in zip(work, in_forks(list(work.values())), strict=True):
            rows[key] |= (
                {"error": "Triton's compiler crashed; see the log"} if isinstance(found, Died) else found
            )
    return list(rows.values())


def _compile(source: ASTSource, gpu: GPUTarget, options: Any) -> dict[str, Any]:
    """In a fork, since LLVM ends the process on an instruction that the target lacks."""
    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: gpu))  # for target_info
    triton.runtime.cache.triton_key = _installation  # its own hashes all of Triton, which takes a second
    try:
        with redirect_stdout(io.StringIO()):  # where ptxas fails, Triton prints the whole PTX
            return _resources(triton.compile(source, gpu, vars(options)), gpu)
    except Exception as error:
        return {"error": _describe(error)}


def _installation() -> str:
    library = Path(triton._C.libtriton.__file__)
    return f"{triton.__version__} {library} {library.stat().st_size} {library.stat().st_mtime_ns}"


def _gpu(target: str) -> GPUTarget:
    match = re.fullmatch(r"sm_(\d+)a?", target)
    if not match or int(match[1]) not in _SHARED_KIB:  # LLVM aborts the process on a target it does not know
        raise ValueError(f"unknown target {target}; use one of {', '.join(f'sm_{n}' for n in _SHARED_KIB)}")
    return GPUTarget("cuda", int(match[1]), 32)


def _specialise(launch: KernelLaunch, gpu: GPUTarget, twins: "_Twins") -> tuple[ASTSource, Any]:
    """What a launch on that GPU would hand to the compiler."""
    kernel, backend = twins.of(launch.kernel), make_backend(gpu)
    kwargs = {"debug": bool(kernel.debug), **{name: twins.of(value) for name, value in launch.kwargs.items()}}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialisation = kernel._pack_args(
        backend, kwargs, *bind(*map(twins.of, launch.args), **kwargs)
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


def _resources(compiled: Any, gpu: GPUTarget) -> dict[str, Any]:
    report = _assembler_report(compiled.asm["ptx"], gpu)
    shared, limit = compiled.metadata.shared, _SHARED_KIB[gpu.arch] * 1024
    columns = getattr(compiled.metadata, "tmem_size", None) or 0
    error = None
    if shared > limit:
        error = (
            f"needs {shared} bytes of shared memory, and the limit is {limit}; reduce blocks or num_stages"
        )
    elif columns > _TENSOR_MEMORY_COLUMNS:
        error = f"needs {columns} columns of tensor memory, and the limit is {_TENSOR_MEMORY_COLUMNS}"
    return {
        "registers": max(map(int, re.findall(r"Used (\d+) registers", report))),
        "spill_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", report))),
        "shared_bytes": shared,
        "error": error,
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


class _Twins:
    """Compilable twins of interpreted functions. Until `stack` closes, their names refer to the twins."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._made: dict[InterpretedFunction, JITFunction] = {}
        stack.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = False
        for name, function in list(vars(tl.standard).items()):
            if isinstance(function, InterpretedFunction) and name in vars(tl.tensor):  # as in x.sum()
                stack.enter_context(mock.patch.object(tl.tensor, name, self.of(function)))

    def of(self, value: Any) -> Any:
        """`value` itself, unless it is or holds an interpreted function."""
        if isinstance(value, tl.constexpr) and isinstance(value.value, InterpretedFunction):
            return tl.constexpr(self.of(value.value))
        if type(value) is tuple and any(isinstance(item, InterpretedFunction) for item in value):
            return tuple(map(self.of, value))
        if not isinstance(value, InterpretedFunction):
            return value
        if value not in self._made:
            self._made[value] = JITFunction(value.fn, **value.kwargs)
            self._rebind(value.fn)
        return self._made[value]

    def _rebind(self, function: Any) -> None:
        """Replace whatever the function names, in its closure, its module, or modules reached from those."""
        names = set(re.findall(r"\w+", inspect.getsource(function)))
        scopes = [function.__globals__]
        for cell in function.__closure__ or ():
            self._stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = self.of(cell.cell_contents)
        for scope in scopes:  # grows as modules are met
            for name in names & scope.keys():
                value = scope[name]
                if inspect.ismodule(value) and not any(vars(value) is seen for seen in scopes):
                    scopes.append(vars(value))
                elif (twin := self.of(value)) is not value and scope[name] is value:
                    self._stack.callback(scope.__setitem__, name, value)
                    scope[name] = twin
