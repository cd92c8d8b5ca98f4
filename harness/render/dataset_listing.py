"""What a dataset holds, for `dataset list`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.dataset.load import Dataset, Pairs
from harness.dataset.wording import size_ranges, span, type_of
from harness.formats.definition import Definition, TensorSpec
from harness.formats.text import counted, size
from harness.formats.workload import Workload
from harness.model.problem import Problem
from harness.render.dataset_common import identity, problems_json, wrapped
from harness.render.report import Block, Report
from harness.render.table import Table


def pull_report(dataset: Dataset, pairs: Pairs, files: set[Path], problems: list[Problem]) -> Report:
    total = sum(file.stat().st_size for file in files)
    held = f"{counted(len(pairs), 'workload')} with {counted(len(files), 'tensor file')} ({size(total)})"
    pin = f"To pin this revision: --dataset {dataset.spec}"
    last = pin if dataset.is_remote else "Nothing to download: only hf:OWNER/NAME is on the hub."
    document = identity(dataset) | {"spec": dataset.spec, "folder": str(dataset.root)}
    document |= {
        "workloads": len(pairs),
        "files": len(files),
        "bytes": total,
        "problems": problems_json(problems),
    }
    return Report(
        lambda: [f"{dataset.label}: {held}", f"in {dataset.root}", last], lambda: document, 0, problems
    )


def listing_report(dataset: Dataset, definitions: list[Definition], pairs: Pairs | None) -> Report:
    listed = dataset, definitions, pairs
    return Report(lambda: _blocks(*listed), lambda: _document(*listed), 0, dataset.problems)


def _document(dataset: Dataset, definitions: list[Definition], pairs: Pairs | None) -> dict[str, Any]:
    document = identity(dataset) | {
        "definitions": [definition_json(dataset, definition) for definition in definitions],
        "problems": problems_json(dataset.problems),
    }
    if pairs is not None:
        document["workloads"] = [{"definition": d.name, **workload.model_dump()} for d, workload in pairs]
    return document


def _blocks(dataset: Dataset, definitions: list[Definition], pairs: Pairs | None) -> Iterator[Block]:
    """With `pairs`, a table of each definition's workloads too."""
    total = sum(len(workloads) for workloads in dataset.workloads.values())
    counts = [counted(len(dataset.definitions), "definition"), counted(total, "workload")]
    counts += [counted(len(dataset.solutions), "solution")] if dataset.solutions else []
    yield f"{dataset.label}: {', '.join(counts)}"
    for definition in definitions:
        workloads = dataset.workloads[definition.name]
        yield ""
        yield f"{definition.name}  ({definition.op_type}, {counted(len(workloads), 'workload')})"
        if ranges := ranges_of(definition, workloads):
            yield from wrapped("  sizes     ", [f"{axis} {span(bounds)}" for axis, bounds in ranges.items()])
        for label, specs in (("  inputs    ", definition.inputs), ("  outputs   ", definition.outputs)):
            yield from wrapped(label, [f"{name}: {_sized(definition, spec)}" for name, spec in specs.items()])
        if baseline := dataset.baseline(definition.name):
            yield f"  baseline  {baseline.name}"
        if chosen := [workload for owner, workload in pairs or () if owner is definition]:
            yield ""
            yield _workload_table(definition, chosen)


def ranges_of(definition: Definition, workloads: list[Workload]) -> dict[str, tuple[int, int]]:
    ranges = size_ranges(workload.axes for workload in workloads)
    return {axis: ranges[axis] for axis in definition.var_axes if axis in ranges}


def _sized(definition: Definition, spec: TensorSpec) -> str:
    """With const axes as numbers."""
    fixed = definition.bind({})
    shape = spec.shape and [str(fixed.get(axis, axis)) for axis in spec.shape]
    return type_of(spec.model_copy(update={"shape": shape}))


def _workload_table(definition: Definition, workloads: list[Workload]) -> Table:
    table = Table(["uuid", *definition.var_axes, "random inputs"], definition.var_axes)
    for workload in workloads:
        random = [name for name in definition.inputs if workload.input(name).type == "random"]
        sizes = [str(workload.axes.get(axis, "-")) for axis in definition.var_axes]
        table.add([workload.uuid, *sizes, ", ".join(random) or "none"])
    return table


def definition_json(dataset: Dataset, definition: Definition) -> dict[str, Any]:
    workloads = dataset.workloads[definition.name]
    baseline = dataset.baseline(definition.name)
    return {
        "name": definition.name,
        "op_type": definition.op_type,
        "axes": {name: axis.value for name, axis in definition.axes.items()},
        "inputs": _specs_json(definition.inputs),
        "outputs": _specs_json(definition.outputs),
        "workloads": len(workloads),
        "sizes": ranges_of(definition, workloads),
        "baseline": baseline and baseline.name,
    }


def _specs_json(specs: dict[str, TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": name, "dtype": spec.dtype, "shape": spec.shape} for name, spec in specs.items()]
