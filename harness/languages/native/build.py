"""C++ and CUDA solutions, through the torch or the tvm-ffi binding."""

import hashlib
import importlib.util
import json
import os
import re
import sysconfig
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from harness.formats import format_of
from harness.languages import cache, mock_gpu, notes, other_gpu
from harness.languages.headers import headers_of
from harness.languages.native import toolchain
from harness.languages.no_gpu import REMEDY
from harness.schema.contest import CAPABILITY, TARGET
from harness.schema.device import Device
from harness.schema.failure import BuildError, Failure, MissingTool
from harness.schema.solution import Solution

_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_MESSAGE_LINES = 60


@dataclass(frozen=True)
class _Binding:
    versions: list[str]  # whatever, besides sources and compilers, decides what is built
    compile: Callable[[str, Path, list[str], Path], Path]  # (name, source root, files, workspace) -> library
    load: Callable[[str, Path], Any]
    export: str  # how to export a function called {0}


def load_entry(solution: Solution, device: Device) -> Callable[..., object]:
    if PurePosixPath(solution.entry_file).suffix not in _SUFFIXES:
        raise BuildError(
            f"The entry file {solution.entry_file} of a {solution.spec.language} solution must end in one of "
            f'{" ".join(_SUFFIXES)}.\nChange the entry point, or set language = "python".'
        )
    compiler = toolchain.cxx()
    versions = [solution.digest, sysconfig.get_platform(), toolchain.version(*compiler.split())]
    uses_cuda = solution.spec.language == "cuda" or any(s.path.endswith(".cu") for s in solution.sources)
    if uses_cuda:
        versions += _prepare_cuda(solution, device)
    binding = (
        _torch_binding(solution, uses_cuda)
        if solution.spec.binding == "torch"
        else _tvm_binding(solution, compiler)
    )
    versions += [*binding.versions, toolchain.fingerprint()]
    name = "library_" + hashlib.sha256(json.dumps(versions).encode()).hexdigest()[:20]
    with cache.turn_to_build(name):
        if uses_cuda and not device.is_gpu:
            if cache.find_library(name) is None:
                _compile(solution, binding, name, load=False)
            raise MissingTool(f"The solution compiles, but CUDA code cannot run on a CPU. {REMEDY}")
        module = _load_cached(binding, name)
        if module is None:
            try:
                module = _compile(solution, binding, name, load=True)
            except BuildError as error:
                here = other_gpu.capability(device) if uses_cuda else None
                with notes.busy("examining", Failure("build-error", str(error), official="COMPILE_ERROR")):
                    if here and _compiles_for_contest(solution, binding, name):
                        raise other_gpu.failure(
                            here, f"it compiles for {TARGET}, but not here. {error}"
                        ) from None
                raise
    function = getattr(module, solution.entry_symbol, None)
    if not callable(function):
        export = binding.export.format(solution.entry_symbol)
        raise BuildError(f"The library exports no function `{solution.entry_symbol}`. Add {export}")
    return mock_gpu.for_compiled(function, solution.spec.binding)


def _prepare_cuda(solution: Solution, device: Device) -> list[str]:
    """Point both bindings at the toolkit and the GPU, and return their versions."""
    if not device.is_gpu and solution.spec.binding == "torch":
        raise MissingTool(f"CUDA code with the torch binding needs a GPU to build and run. {REMEDY}")
    toolkit = toolchain.cuda_home()
    # The contest's builders name no target, so each takes the GPU's own, without the suffix "a".
    architecture = "{}.{}".format(*(device.capability or CAPABILITY))
    os.environ["CUDA_HOME"] = str(toolkit)
    os.environ.setdefault("TVM_FFI_CUDA_ARCH_LIST", architecture)
    return [toolchain.version(str(toolkit / "bin" / "nvcc")), architecture]


def _compiles_for_contest(solution: Solution, binding: _Binding, name: str) -> bool:
    """Asked of CUDA code that does not compile for this GPU."""
    with suppress(BuildError, MissingTool), mock_gpu.on_another_gpu():
        if cache.find_library(f"{name}_contest") is None:
            _compile(solution, binding, f"{name}_contest", load=True)
        return True
    return False


def _load_cached(binding: _Binding, name: str) -> Any:
    if library := cache.find_library(name):
        with suppress(Exception):  # building afresh repairs it, or says what is wrong
            return binding.load(name, library)
    return None


def _compile(solution: Solution, binding: _Binding, name: str, *, load: bool) -> Any:
    """Build in a private folder, where neither binding's own lock file can outlive a killed build."""
    try:
        with tempfile.TemporaryDirectory(
            prefix="harness-build-", dir=toolchain.scratch_root(), ignore_cleanup_errors=True
        ) as scratch:
            workspace = Path(scratch).resolve()
            root = cache.write_sources(solution, workspace / "sources")
            files = [
                str(root / s.path) for s in solution.sources if PurePosixPath(s.path).suffix in _SUFFIXES
            ]
            began_ns = time.time_ns()
            try:
                library = binding.compile(name, root, files, workspace)
                module = binding.load(name, library) if load else None
            except Exception as error:
                message = _compiler_message(str(error), root)
                raise toolchain.machine_fault(message) or BuildError(_explain(message)) from None
            headers = [path for path in headers_of(scratch) if not path.startswith((scratch, str(workspace)))]
            cache.keep_library(name, library, headers, began_ns)
            return module
    except OSError as error:
        raise cache.no_room(error) from None


def _compiler_message(output: str, root: Path) -> str:
    """The diagnostics, without ninja's progress and command lines, and with the solution's own file names."""
    noise = re.compile(r"\[\d+/\d+\] |^FAILED: |^ninja|^std(out|err):$| -o \S+\.(o|so) *$| -MMD ")
    lines = [line for line in output.splitlines() if line.strip() and not noise.search(line)]
    return "\n".join(lines).replace(f"{root}{os.sep}", "").replace(f"{root.parent}{os.sep}", "") or output


def _explain(message: str) -> str:
    if "PyInit_" in message:
        return "The library defines no module. Add PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { ... }."
    lines = message.splitlines()
    first_error = next((i for i, line in enumerate(lines) if re.search(r"\berror\b", line)), 0)
    shown = lines[max(0, first_error - 5) :][:_MESSAGE_LINES]  # warnings must not crowd the error out
    text = "\n".join(["The build failed:", *shown])
    if len(shown) < len(lines):
        text += f"\n({len(lines) - len(shown)} more lines)"
    if re.search(r"\b(torch|ATen|c10|pybind11)/\S+: No such file", message):
        text += '\nTorch\'s headers need binding = "torch"; the default is "tvm-ffi".'
    if re.search(r"\btvm/ffi/\S+: No such file", message):
        text += '\nThese headers need binding = "tvm-ffi".'
    if "not supported on .target" in message:
        text += "\nThe contest's builder targets plain sm_100; for sm_100a, build from Python."
    return text


def _torch_binding(solution: Solution, uses_cuda: bool) -> _Binding:
    if importlib.util.find_spec("setuptools") is None:
        raise MissingTool(f"The torch binding needs setuptools. {toolchain.INSTALL_EXTRA}")
    imported: dict[Path, Any] = {}  # torch imports what it builds, which must not be registered twice

    def compile(name: str, root: Path, files: list[str], workspace: Path) -> Path:
        from torch.utils import cpp_extension

        if uses_cuda:
            cpp_extension.CUDA_HOME = os.environ["CUDA_HOME"]  # it looks only once, on import
        options: dict[str, Any] = format_of(solution).torch_options(solution)
        options["extra_include_paths"] = [str(root), *options.get("extra_include_paths", ())]
        module: Any = cpp_extension.load(
            name, files, build_directory=str(workspace), with_cuda=uses_cuda, **options
        )
        imported[Path(module.__file__)] = module
        return Path(module.__file__)

    def load(name: str, library: Path) -> Any:
        if library not in imported:
            spec: Any = importlib.util.spec_from_file_location(name, library)
            imported[library] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(imported[library])
        return imported[library]

    versions = [torch.__version__, str(torch.version.git_version), sysconfig.get_config_var("SOABI")]
    return _Binding(versions, compile, load, 'm.def("{0}", &{0}); to its PYBIND11_MODULE.')


def _tvm_binding(solution: Solution, compiler: str) -> _Binding:
    try:
        import tvm_ffi
        import tvm_ffi.cpp
    except ImportError:
        raise MissingTool(f"The tvm-ffi binding needs apache-tvm-ffi. {toolchain.INSTALL_EXTRA}") from None
    has_cu = any(source.path.endswith(".cu") for source in solution.sources)
    targets_cuda = "cuda" in map(str.lower, solution.spec.target_hardware)
    flags = toolchain.cuda_link_flags(compiler) if has_cu or targets_cuda else []

    def compile(name: str, root: Path, files: list[str], workspace: Path) -> Path:
        library = tvm_ffi.cpp.build(
            name,
            cpp_files=[file for file in files if not file.endswith(".cu")],
            cuda_files=[file for file in files if file.endswith(".cu")],
            extra_include_paths=[str(root)],
            extra_ldflags=flags,
            build_directory=str(workspace),
        )
        return Path(library)

    return _Binding(
        [tvm_ffi.__version__, *flags],
        compile,
        lambda _, library: tvm_ffi.load_module(str(library)),
        "TVM_FFI_DLL_EXPORT_TYPED_FUNC({0}, {0});",
    )
