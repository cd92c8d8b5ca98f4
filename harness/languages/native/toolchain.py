"""Finds the compilers, and tells their complaints about this machine from those about the code."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from harness.schema.dependencies import stamp
from harness.schema.failure import MissingTool

INSTALL_EXTRA = "Run `pip install 'kernel-harness[cuda]'`."
_INSTALL_TOOLKIT = "Install the CUDA toolkit, and set CUDA_HOME to its folder."
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
_STEERING_VARIABLES = (
    *("CC", "CXX", "COMPILER_PATH", "GCC_EXEC_PREFIX", "LD_RUN_PATH"),
    *("CUDA_HOME", "CUDA_PATH", "CUTLASS_DIR", "NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
    *("TORCH_CUDA_ARCH_LIST", "TVM_FFI_CUDA_ARCH_LIST"),
)
_MACHINE_FAULTS = {
    r"Python\.h: No such file": "Install Python's headers (python3-dev on Debian and Ubuntu).",
    r"(cutlass|cute)/\S+: No such file": "Add CUTLASS's include folder to CPATH.",
    r"\bcuda(_runtime|_runtime_api|_bf16|_fp\d+|_pipeline|Typedefs)?\.h: No such file": _INSTALL_TOOLKIT,
    r"\b(cu(blas|dnn|sparse|solver|rand|fft)\w*|nvrtc|mma)\.h: No such file": _INSTALL_TOOLKIT,
    r"\b(cuda|cub|thrust|nv|crt)/\S+: No such file": _INSTALL_TOOLKIT,
    r"undefined symbol: (cu[A-Z]|cuda[A-Z]|cublas)\w+": _INSTALL_TOOLKIT,
    r"cannot find -l\w+|cannot open shared object file": "Install that library, or add its folder to "
    "LIBRARY_PATH and LD_LIBRARY_PATH.",
    r"Unsupported gpu architecture|Unknown CUDA arch|Invalid CUDA arch": "Use a newer CUDA toolkit.",
    r"unsupported (GNU|clang) version": "Use a C++ compiler that this CUDA toolkit supports.",
    r"No space left on device|Disk quota exceeded|failed to map segment": "Set TMPDIR to another folder.",
    r"Killed signal terminated|virtual memory exhausted": "Free some memory, or set MAX_JOBS=1.",
}
# An echoed line, or a diagnostic at a line that is neither fatal nor the toolkit's check of the compiler.
_MAY_QUOTE = re.compile(r"\s|(?!\S*/crt/host_config\.h:)[^:]+(:\d+:\d+|\(\d+\)): (?!fatal error: )")


def fingerprint() -> str:
    """Of the variables that steer a compiler, and of the folders that they add to its search.

    A dependency file names neither a system folder's headers, nor one that would now be found first.
    """
    values = {name: os.environ.get(name, "") for name in (*_STEERING_VARIABLES, *_SEARCH_PATHS)}
    folders = [folder for name in _SEARCH_PATHS for folder in values[name].split(os.pathsep) if folder]
    stamps = list(map(stamp, [*folders, "/usr/local/include"]))
    return hashlib.sha256(json.dumps([values, stamps]).encode()).hexdigest()[:16]


def reach_own_tools() -> None:
    """An environment that is not activated, as under pipx, still holds its own ninja."""
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def cxx() -> str:
    """The C++ compiler, having checked for it and for ninja."""
    reach_own_tools()
    name = os.environ.get("CXX") or "c++"
    if not shutil.which(name.split()[0]):
        raise MissingTool(f"The C++ compiler `{name}` was not found. Install g++, or set CXX.")
    if not shutil.which("ninja"):
        raise MissingTool(f"The build tool ninja was not found. {INSTALL_EXTRA}")
    return name


def cuda_home() -> Path:
    """The toolkit's folder. The nvcc on PATH may be a wrapper that lives outside it."""
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        places = [Path(chosen)]
    else:
        on_path = shutil.which("nvcc")
        places = [*([Path(on_path).resolve().parents[1]] if on_path else []), Path("/usr/local/cuda")]
    toolkits = [place for place in places if (place / "bin" / "nvcc").is_file()]
    if not toolkits:
        raise MissingTool(f"The CUDA compiler nvcc was not found in {places[0] / 'bin'}. {_INSTALL_TOOLKIT}")
    return next((place for place in toolkits if (place / "nvvm").is_dir()), toolkits[0])


def scratch_root() -> str:
    """A folder to build in. Both bindings write its path into ninja's file unquoted."""
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
        if re.fullmatch(r"[\w/.+@=,-]+", os.path.realpath(folder)) and os.access(folder, os.W_OK):
            return folder
    raise MissingTool("ninja cannot build in the temporary folder. Set TMPDIR to a path without spaces.")


def version(*command: str) -> str:
    return _output(*command, "--version")


def cuda_link_flags(compiler: str) -> list[str]:
    """The contest links the driver and cuBLAS. Those absent here are left out: most kernels need neither."""
    try:
        folders = [cuda_home() / "lib64", cuda_home() / "lib64" / "stubs"]
    except MissingTool:
        return []
    flags = []
    for name in ("cuda", "cublas"):
        system = Path(_output(*compiler.split(), f"-print-file-name=lib{name}.so").strip())
        found = [
            path for path in (system, *(folder / f"lib{name}.so" for folder in folders)) if path.is_file()
        ]
        if found:
            flags += [f"-L{found[0].parent}", f"-l{name}"]
    return [*flags, f"-Wl,-rpath,{folders[0]}"]


def machine_fault(output: str) -> MissingTool | None:
    """The error to raise if the tools blame the machine. What they quote from a source does not count."""
    lines = [line[:1000] for line in output.splitlines() if not _MAY_QUOTE.match(line[:1000])]
    for pattern, remedy in _MACHINE_FAULTS.items():
        if line := next((line for line in lines if re.search(pattern, line)), None):
            return MissingTool(f"The solution cannot be built on this machine: {line.strip()}\n{remedy}")
    return None


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise MissingTool(f"`{' '.join(command)}` does not run ({error}). Reinstall that compiler.") from None
