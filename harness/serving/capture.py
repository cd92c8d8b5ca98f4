"""Calls of marked functions, kept as a dataset's workloads."""

import math
import os
import shlex
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from harness.dataset.load import open_dataset
from harness.files.reading import AnyPath
from harness.files.text import counted, one_line, size
from harness.formats.flashinfer.records import read_records
from harness.formats.flashinfer.writing import blob_place, put_blob, put_definition, put_workloads, uuid_of
from harness.schema.definition import Definition
from harness.schema.errors import InputError, as_input_errors, suggest
from harness.schema.workload import Input, ScalarInput, Workload
from harness.serving.calls import Misfit, OperatorCall, as_inputs, capturing_graph, key_of, read_call
from harness.serving.operator import DECLINED, Operator, opened

_MOST_KEYS = 4096  # a number that changes with every call would otherwise fill the memory


@dataclass
class Captured:
    """`counts` has the new workloads by definition, and `skipped` says why other calls were not kept."""

    counts: dict[str, int] = field(default_factory=dict)
    bytes: int = 0
    skipped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        kept = ", ".join(f"{counted(count, 'workload')} of {name}" for name, count in self.counts.items())
        lines = [f"Captured {kept} ({size(self.bytes)})." if kept else "Captured nothing new."]
        return "\n".join(map(one_line, [*lines, *(f"Skipped: {reason}" for reason in self.skipped)]))


@contextmanager
def capture(folder: AnyPath, *, max_workloads: int = 64, max_bytes: int = 2**30) -> Iterator[Captured]:
    """Each new shape of a marked function's call becomes a workload in `folder`, with its real tensors.

    The block adds at most `max_workloads` to each definition, and `max_bytes` of tensors in all.
    """
    if not (max_workloads >= 0 and max_bytes >= 0):
        raise InputError("max_workloads and max_bytes cannot be negative")
    with as_input_errors():
        recorder = _Recorder(Path(os.path.expanduser(folder)).absolute(), max_workloads, max_bytes)
    with opened(recorder.look, answers=False):
        yield recorder.captured


class _Recorder:
    def __init__(self, root: Path, max_workloads: int, max_bytes: int) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self.captured = Captured()
        self._root, self._max_workloads, self._max_bytes = root, max_workloads, max_bytes
        self._records = read_records(root)
        self._uuids = {uuid for _, uuid in self._records.workload_places}
        self._seen: set[tuple[Any, ...]] = set()
        self._told: set[tuple[str, object]] = set()
        self._lock = threading.Lock()

    def look(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Before the call, which may change its inputs. Nothing that goes wrong here stops the model."""
        if torch.compiler.is_compiling() or (key := key_of(operator, args, kwargs)) in self._seen:
            return DECLINED
        with self._lock:
            try:
                with as_input_errors():
                    call = read_call(self._definition(operator, args, kwargs), operator, args, kwargs)
                    if capturing_graph(call.device):  # its tensors hold no values yet
                        return DECLINED
                    self._keep(self._records.definitions[operator.name], call)
            except (Misfit, InputError) as error:
                self._skip(operator.name, type(error), str(error))
            if len(self._seen) < _MOST_KEYS:
                self._seen.add(key)
        return DECLINED

    def _definition(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Definition:
        """The folder's own, or else the default dataset's, which is copied in."""
        name, known = operator.name, self._records.definitions
        if name not in known:
            if (name, InputError) in self._told or not (found := open_dataset().definitions.get(name)):
                flags = [word for text in as_inputs(operator, args, kwargs) for word in ("--input", text)]
                add = ["harness", "dataset", "add", str(self._root), "--name", name, "--reference", "ref.py"]
                remedy = (
                    f"Add it with `{shlex.join([*add, *flags])}`, and an --axis for each size that varies."
                )
                raise InputError(
                    f'no definition "{name}"', path=self._root, remedy=suggest(name, known, remedy)
                )
            put_definition(self._root, found, self._records)
            known[name] = found
        return known[name]

    def _keep(self, definition: Definition, call: OperatorCall) -> None:
        name, captured = definition.name, self.captured
        uuid = uuid_of("captured", name, call.axes, call.numbers)
        if uuid in self._uuids:
            return
        shown = definition.bind(call.axes)
        if hidden := [a for spec in definition.outputs.values() for a in spec.shape or () if a not in shown]:
            raise Misfit(f'no input of {name} shows the axis "{hidden[0]}", so its calls cannot be kept')
        if not all(map(math.isfinite, call.numbers.values())):
            raise Misfit(f"a call of {name} has a number that is not finite, which no workload can hold")
        if captured.counts.get(name, 0) >= self._max_workloads:
            return self._skip(
                name, "count", f"{name} has more shapes than max_workloads={self._max_workloads}"
            )
        inputs: dict[str, Input] = {key: ScalarInput(value=x) for key, x in call.numbers.items()}
        files, needed = [], 0
        for key, x in call.tensors.items():
            if x.nbytes <= self._max_bytes:
                content = safetensors.torch.save({key: x.detach().cpu().resolve_neg().contiguous()})
                inputs[key] = place = blob_place(definition, key, content)
                if not (self._root / place.path).exists():
                    files.append((place, content))
                    needed += len(content)
            if key not in inputs or captured.bytes + needed > self._max_bytes:
                return self._skip(name, "bytes", f"the tensors of {name} go past max_bytes={self._max_bytes}")
        for place, content in files:
            put_blob(self._root, place, content)
        captured.bytes += needed
        ordered = {key: inputs[key] for key in definition.inputs}
        if put_workloads(self._root, definition, [Workload(uuid=uuid, axes=call.axes, inputs=ordered)]):
            captured.counts[name] = captured.counts.get(name, 0) + 1
        self._uuids.add(uuid)

    def _skip(self, name: str, kind: object, reason: str) -> None:
        """Once for each operator and kind of reason."""
        if (name, kind) not in self._told:
            self._told.add((name, kind))
            self.captured.skipped.append(reason)
            warnings.warn(f"not captured: {reason}", RuntimeWarning, stacklevel=2)
