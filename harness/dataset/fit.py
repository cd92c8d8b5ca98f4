"""Does a workload fit its definition, and do its tensor files hold what it says?"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.dataset.tensor_files import StoredTensor, read_header
from harness.formats.definition import DTYPE_BYTES, Definition
from harness.formats.errors import InputError, suggest
from harness.formats.workload import SafetensorsInput, ScalarInput, Workload

# The largest public workloads, of mixture-of-experts layers, take 64 GB in all.
MAX_TENSOR_BYTES = 64 * 2**30
MAX_WORKLOAD_BYTES = 128 * 2**30


@dataclass(frozen=True)
class Misfit:
    code: str
    cause: str
    remedy: str | None
    fatal: bool = True  # the workload cannot be run as its author meant


@dataclass
class Fit:
    misfits: list[Misfit] = field(default_factory=list)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # the inputs that can be read, by name


def fit(definition: Definition, workload: Workload, locate: Callable[[str], Path]) -> Fit:
    """`locate` turns a path as the workload writes it into a file."""
    found = Fit(record_misfits(definition, workload))
    for path in workload.blob_paths:
        inputs = {
            name: source
            for name in definition.inputs
            if isinstance(source := workload.input(name), SafetensorsInput) and source.path == path
        }
        if not inputs:
            continue
        try:
            header = read_header(locate(path), path)
        except InputError as error:
            found.misfits.append(Misfit("blob", f"{_cannot_read(*inputs)}\n  {error.cause}", error.remedy))
            continue
        for name, source in inputs.items():
            misfits = list(_tensor_misfits(definition, workload, name, source, header))
            found.misfits += misfits
            if not misfits:
                found.tensors[name] = header[source.tensor_key]
    return found


def record_misfits(definition: Definition, workload: Workload) -> list[Misfit]:
    """Those that show without opening a file."""
    checks = (_axis_misfits, _input_misfits, _size_misfits)
    return [misfit for check in checks for misfit in check(definition, workload)]


def _axis_misfits(definition: Definition, workload: Workload) -> Iterator[Misfit]:
    specs = [*definition.inputs.values(), *definition.outputs.values()]
    used = {axis for spec in specs for axis in spec.shape or ()}
    unset = [name for name in definition.var_axes if name not in workload.axes]
    for name, value in workload.axes.items():
        if name not in definition.axes:
            remedy = suggest(name, unset, "Remove it.")
            yield Misfit("unknown-axis", f'the definition has no axis "{name}"', remedy, fatal=False)
        elif (fixed := definition.axes[name].value) not in (None, value):
            cause = f'axis "{name}" is set to {value}, but the definition fixes it at {fixed}, which is used'
            yield Misfit("const-axis", cause, "Remove it from the workload.", fatal=False)
    for name in unset:
        strays = [stray for stray in workload.axes if stray not in definition.axes]
        misspelt = next((stray for stray in strays if suggest(stray, [name])), None)
        remedy = f'Is "{misspelt}" meant to be "{name}"?' if misspelt else 'Add it to the workload\'s "axes".'
        yield Misfit("missing-axis", f'axis "{name}" is not set', remedy, fatal=name in used)


def _input_misfits(definition: Definition, workload: Workload) -> Iterator[Misfit]:
    unlisted = [name for name in definition.inputs if name not in workload.inputs]
    for name, source in workload.inputs.items():
        if name not in definition.inputs:
            # An unlisted input is drawn at random, so a misspelling would swap real data for noise.
            remedy = suggest(name, unlisted, f"Its inputs are {', '.join(definition.inputs)}.")
            yield Misfit(
                "unknown-input", f'the definition has no input "{name}"', remedy, fatal=bool(unlisted)
            )
        elif isinstance(source, ScalarInput) and (shape := definition.inputs[name].shape):
            cause = f'input "{name}" is a scalar, but the definition wants a tensor [{", ".join(shape)}]'
            yield Misfit("shape", cause, "Make it random, or read it from a safetensors file.")


def _size_misfits(definition: Definition, workload: Workload) -> Iterator[Misfit]:
    sizes = definition.bind(workload.axes)
    total = 0
    for name, spec in [*definition.inputs.items(), *definition.outputs.items()]:
        # An empty axis counts as 1, since the others still overflow a tensor's strides.
        count = DTYPE_BYTES[spec.dtype] * math.prod(sizes.get(axis) or 1 for axis in spec.shape or ())
        if count > MAX_TENSOR_BYTES:
            shape = [sizes.get(axis) for axis in spec.shape or ()]
            cause = (
                f'"{name}", {spec.dtype} {shape}, is over the limit of {MAX_TENSOR_BYTES >> 30} GiB a tensor'
            )
            yield Misfit("too-large", cause, "Check the workload's axes.")
            return
        total += count
    if total > MAX_WORKLOAD_BYTES:
        cause = f"its tensors take {total >> 30} GiB; the limit is {MAX_WORKLOAD_BYTES >> 30} GiB a workload"
        yield Misfit("too-large", cause, "Check the workload's axes.")


def _tensor_misfits(
    definition: Definition,
    workload: Workload,
    name: str,
    source: SafetensorsInput,
    header: dict[str, StoredTensor],
) -> Iterator[Misfit]:
    def misfit(code: str, cause: str, remedy: str) -> Misfit:
        return Misfit(code, f"{_cannot_read(name)}\n  {source.path} {cause}.", remedy)

    spec, key = definition.inputs[name], source.tensor_key
    if key not in header:
        keys = f"It holds {', '.join(sorted(header)[:20]) or 'no tensors'}."
        yield misfit("missing-key", f'has no tensor "{key}"', suggest(key, header, keys))
        return
    stored = header[key]
    if stored.dtype != spec.dtype:
        cause = f'holds "{key}" as {stored.dtype}, but the definition wants {spec.dtype}'
        yield misfit("dtype", cause, f"Save it as {spec.dtype}.")
    sizes = definition.bind(workload.axes)
    if spec.shape is None:
        cause = "gives a tensor, but the definition wants a plain number"
        yield misfit("shape", cause, 'Write it as {"type": "scalar", "value": ...}.')
    elif all(axis in sizes for axis in spec.shape) and stored.shape != definition.shape_of(spec, sizes):
        wanted = ", ".join(f"{axis}={sizes[axis]}" for axis in spec.shape)
        cause = f'holds "{key}" with shape {list(stored.shape)}, but the workload wants [{wanted}]'
        yield misfit("shape", cause, "Correct the workload's axes, or save the tensor again.")


def _cannot_read(*names: str) -> str:
    quoted = ", ".join(f'"{name}"' for name in names)
    return f"cannot read input{'s' if len(names) > 1 else ''} {quoted}"
