"""How SOL-ExecBench's problems are recognised and read, and how its solutions are built and called."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.formats.base import Format
from harness.formats.records import Records
from harness.formats.sol_execbench.records import problem_folders, read_problems, solution_from
from harness.schema.failure import MissingTool
from harness.schema.solution import CompileOptions, Solution

_PACKAGES = {  # by language: the module, and the distribution that has it
    "cute_dsl": ("cutlass", "nvidia-cutlass-dsl"),
    "cutile": ("cuda.tile", "cuda-tile"),
    "cudnn_frontend": ("cudnn", "nvidia-cudnn-frontend"),
}


class SolExecBench(Format):
    title = "SOL-ExecBench"
    layout = "a folder of SOL-ExecBench problems"
    own_family = zeroed_outputs = named_outputs = True

    def recognises(self, folder: Path, *, nested: bool = True) -> bool:
        return any(problem_folders(folder) if nested else problem_folders(folder, 0))

    def read(self, folder: Path) -> Records:
        return read_problems(folder)

    def read_solution(self, record: Any, path: Path) -> Solution | None:
        return solution_from(record, path)

    def owns(self, solution: Solution) -> bool:
        return bool(solution.spec.languages)

    def prepare_build(self, solution: Solution, on_gpu: bool, sources: Callable[[], Path]) -> None:
        for language in solution.spec.languages or ():
            if language in _PACKAGES:
                module, distribution = _PACKAGES[language]
                if not (find_spec(module.partition(".")[0]) and find_spec(module)):
                    remedy = f"Run `pip install {distribution}`."
                    raise MissingTool(f"The language {language} needs `{module}`. {remedy}")
                if not on_gpu:
                    raise MissingTool(f"The language {language} needs an NVIDIA GPU, here or through --ray.")
        if solution.spec.language != "cuda":
            sys.path.append(str(sources()))  # its files import one another by bare name

    def torch_options(self, solution: Solution) -> dict[str, list[str]]:
        import torch

        options = solution.spec.compile_options or CompileOptions(cuda_cflags=[], ld_flags=[])
        cutlass = Path(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"))
        stubs = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64", "stubs")
        target = []
        if not any("-gencode" in flag or "-arch" in flag for flag in options.cuda_cflags):
            major, minor = torch.cuda.get_device_capability()
            name = f"{major}{minor}{'a' * (major >= 9)}"  # with the instructions that only this GPU has
            target = [f"-gencode=arch=compute_{name},code=sm_{name}"]
        return {
            "extra_cflags": options.cflags,
            "extra_cuda_cflags": [*target, *options.cuda_cflags],
            "extra_ldflags": [*options.ld_flags, f"-L{stubs}"],
            "extra_include_paths": [str(cutlass / "include"), str(cutlass / "tools" / "util" / "include")],
        }


FORMAT = SolExecBench()
