"""Pieces that the reports on datasets share."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from harness.dataset.load import Dataset
from harness.dataset.sizes import size_ranges
from harness.schema.definition import Definition, TensorSpec
from harness.schema.problem import Problem
from harness.schema.workload import Workload

if TYPE_CHECKING:
    from harness.dataset.revisions.diff import Diff
    from harness.dataset.revisions.snapshot import DatasetSnapshot

WIDTH = 110


def identity(source: "Dataset | DatasetSnapshot") -> dict[str, Any]:
    return {"dataset": source.label, "revision": source.revision}


def revisions_json(diff: "Diff") -> dict[str, Any]:
    return {"old": identity(diff.old), "new": identity(diff.new), "problems": problems_json(diff.problems)}


def problems_json(problems: Iterable[Problem]) -> list[dict[str, Any]]:
    return [{"path": p.path, "line": p.line, "message": p.message, "remedy": p.remedy} for p in problems]


def wrapped(label: str, items: list[str]) -> Iterator[str]:
    """Comma-separated after `label`, breaking only between items."""
    line = label
    for index, item in enumerate(items):
        item += "," if index + 1 < len(items) else ""
        if len(line) > len(label) and len(line) + len(item) > WIDTH:
            yield line.rstrip()
            line = " " * len(label)
        line += f"{item} "
    yield line.rstrip()


def ranges_of(definition: Definition, workloads: list[Workload]) -> dict[str, tuple[int, int]]:
    ranges = size_ranges(workload.axes for workload in workloads)
    return {axis: ranges[axis] for axis in definition.var_axes if axis in ranges}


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
