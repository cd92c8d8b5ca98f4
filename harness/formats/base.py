"""What a format decides. The defaults suit one that has only its own way of laying out files."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from harness.formats.records import Records
from harness.schema.solution import Solution


class Format(ABC):
    title: ClassVar[str]
    layout: ClassVar[str]  # ends the sentence "A dataset is ..."
    contest_rules: ClassVar[bool] = False  # the contest's settings, calling convention and traces apply
    own_family: ClassVar[bool] = (
        False  # its folder has a `tensors.py`, which draws inputs and compares outputs
    )
    zeroed_outputs: ClassVar[bool] = False  # destinations start as zeros, which a kernel may add to
    named_outputs: ClassVar[bool] = False  # references and solutions may return a dict

    @abstractmethod
    def recognises(self, folder: Path, *, nested: bool = True) -> bool:
        """Without `nested`, only the folder's own files are looked at."""

    @abstractmethod
    def read(self, folder: Path) -> Records:
        """Its definitions name this format's folder in `source_format`."""

    def read_solution(self, record: Any, path: Path) -> Solution | None:
        """From a parsed JSON file, if that is one of this format's."""
        return None

    def owns(self, solution: Solution) -> bool:
        """Whether the solution is built by this format's rules."""
        return False

    def prepare_build(self, solution: Solution, on_gpu: bool, sources: Callable[[], Path]) -> None:
        """In the solution's process, before its language builds it. May raise MissingTool."""
        return

    def torch_options(self, solution: Solution) -> dict[str, list[str]]:
        """Keywords for `torch.utils.cpp_extension.load`."""
        return {}
