"""What SOL-ExecBench's solutions expect of a build beyond the contest's."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from harness.candidate.builders import cache
from harness.candidate.builders.errors import MissingTool
from harness.formats.definition import Definition
from harness.formats.solution import CompileOptions, Solution

_PACKAGES = {  # by language: the module, and the distribution that has it
    "cute_dsl": ("cutlass", "nvidia-cutlass-dsl"),
    "cutile": ("cuda.tile", "cuda-tile"),
    "cudnn_frontend": ("cudnn", "nvidia-cudnn-frontend"),
}


def prepare(solution: Solution, device: str) -> None:
    """Raises MissingTool unless this machine has each language's toolchain."""
    for language in solution.spec.languages or ():
        if language in _PACKAGES:
            module, distribution = _PACKAGES[language]
            if not (find_spec(module.partition(".")[0]) and find_spec(module)):
                raise MissingTool(
                    f"The language {language} needs `{module}`. Run `pip install {distribution}`."
                )
            if device == "cpu":
                raise MissingTool(f"The language {language} needs an NVIDIA GPU, here or through --ray.")
    if solution.spec.languages and solution.spec.language != "cuda":
        sys.path.append(str(cache.package_folder(solution)))  # its files import one another by bare name


def torch_options(solution: Solution) -> dict[str, list[str]]:
    """Keywords for torch's builder; `extra_include_paths` is to be added to the sources' own folder."""
    if not solution.spec.languages:
        return {"extra_include_paths": []}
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


def by_position(function: Callable[..., object], definition: Definition) -> Callable[..., object]:
    """Its references and solutions may return their outputs by name, in a dict."""
    if not definition.sol_execbench:
        return function
    names = list(definition.outputs)

    def call(*arguments: Any) -> object:
        returned = function(*arguments)
        return [returned.get(name) for name in names] if isinstance(returned, dict) else returned

    return call
