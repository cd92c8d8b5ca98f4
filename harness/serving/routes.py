"""A solution, built in this process and made callable as the function that it stands for."""

import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.candidate import builders, interpreter
from harness.formats.definition import Definition
from harness.formats.solution import Solution
from harness.judge.tensors import torch_dtype
from harness.model.result import Result
from harness.serving.calls import Call

Function = Callable[..., Any]

_ASKS_FOR_STREAM = re.compile(r"getCurrentCUDAStream|TVMFFIEnvGetStream")
_WAITS = re.compile(r"[sS]ynchronize\(")
_interpreting = threading.RLock()  # Triton's interpreter keeps its grid in a global


def built(solution: Solution, definition: Definition, device: torch.device) -> Function:
    """Raises whatever the build does. The builders set variables as if the process were theirs."""
    before = {name: os.environ.get(name) for name in ("TORCH_EXTENSIONS_DIR", "CUDA_HOME", "PATH")}
    try:
        return _built(solution, definition, device)
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _built(solution: Solution, definition: Definition, device: torch.device) -> Function:
    if device.type == "cuda":
        with torch.cuda.device(device):
            function = builders.build(solution, definition, str(device))
        return (
            _under(lambda: torch.cuda.device(device), function) if torch.cuda.device_count() > 1 else function
        )
    if solution.spec.language != "triton":
        return builders.build(solution, definition, "cpu")
    if "triton" not in sys.modules and not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    import triton

    if not triton.knobs.runtime.interpret:
        raise builders.MissingTool("On a CPU, Triton needs TRITON_INTERPRET=1, set before it is imported.")
    interpreter.patch()
    return _under(lambda: _interpreting, builders.build(solution, definition, "cpu"))


class Route:
    """One solution, for the calls that share a key."""

    def __init__(
        self, solution: Solution, function: Function, definition: Definition, call: Call, result: Result
    ) -> None:
        self.name = solution.name
        self._function, self._device = function, call.device
        self._count = len(definition.outputs)
        self._places, self._defaults = call.places, call.defaults
        self._as_given = call.as_given
        self._destinations = [
            (definition.shape_of(spec, call.axes), torch_dtype(spec.dtype))
            for spec in (definition.outputs.values() if solution.spec.destination_passing_style else ())
        ]
        self._allocate: Function = torch.zeros if definition.sol_execbench else torch.empty
        self._calls = 0
        self._first: Sequence[Any] = ()
        self._reuses_outputs = False
        self._settling = threading.Lock()
        # A graph cannot hold a wait for the GPU. The timer tells no copy's direction, so any counts.
        self._fits_graphs = not any(
            launch.name.startswith("memcpy") for launch in result.launches
        ) and not any(_WAITS.search(source.content) for source in solution.sources)
        self._default_stream_only = solution.spec.language in ("cpp", "cuda") and not any(
            _ASKS_FOR_STREAM.search(source.content) for source in solution.sources
        )
        self.conditional = call.device.type == "cuda"  # whether `obstacle` can find one

    def obstacle(self) -> str | None:
        """Why it cannot take the call that is being made on a GPU."""
        if self._default_stream_only:
            if torch.cuda.current_stream(self._device) != torch.cuda.default_stream(self._device):
                return f"{self.name} launches on the default stream, and the call is on another"
        elif torch.cuda.is_current_stream_capturing():
            if not self._fits_graphs:
                return f"{self.name} copies memory or waits for the GPU, which may break a CUDA graph"
            if not self._calls:
                return f"{self.name} had not run at these sizes before the CUDA graph's capture"
        elif self._calls and self._fits_graphs:
            self.conditional = False
        return None

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._as_given:
            values = (*args, *kwargs.values(), *self._defaults)
            args = tuple([values[place] for place in self._places])
        if self._destinations:
            outputs = [
                self._allocate(shape, dtype=dtype, device=self._device) for shape, dtype in self._destinations
            ]
            self._function(*args, *outputs)
            self._calls = 1
        elif self._calls < 2 or self._reuses_outputs:
            outputs = self._copied(args)
        else:
            returned = self._function(*args)
            if self._count == 1 and type(returned) is Tensor:
                return returned
            outputs = self._listed(returned)
        return outputs[0] if self._count == 1 else tuple(outputs)

    def _listed(self, returned: Any) -> list[Any]:
        outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(outputs) != self._count:
            raise TypeError(f"it returned {len(outputs)} values, and the definition has {self._count}")
        return outputs

    def _copied(self, args: tuple[Any, ...]) -> list[Any]:
        """A solution may return one buffer from every call, and pass. Its first two calls tell if it does."""
        with self._settling:
            outputs = self._listed(self._function(*args))
            pairs = zip(self._first, outputs, strict=False)
            self._reuses_outputs |= any(
                isinstance(x, Tensor) and x.data_ptr() == y.data_ptr() for x, y in pairs
            )
            self._first = () if self._calls else outputs
            copies = [x.clone() if isinstance(x, Tensor) else x for x in outputs]
            self._calls += 1
            return copies


def _under(context: Callable[[], Any], function: Function) -> Function:
    def call(*args: Any) -> Any:
        with context():
            return function(*args)

    return call
