"""What `dataset add` wrote."""

import shlex

from harness.dataset.wording import type_of
from harness.evaluation.any_operator import Added
from harness.formats.definition import TensorSpec
from harness.formats.text import counted
from harness.render.report import Report


def report(added: Added) -> Report:
    definition, known = added.definition, len(added.workloads) - added.new
    command = [
        "harness",
        "evaluate",
        "kernel.py",
        "--dataset",
        str(added.folder),
        "--definition",
        definition.name,
    ]
    lines = [
        f"{definition.name}({_listed(definition.inputs)}) -> {_listed(definition.outputs)}",
        f"Added {counted(added.new, 'workload')} to {added.folder}"
        + f"; it had {known} already" * bool(known)
        + ".",
        f"Next: {shlex.join(command)}",
    ]
    document = {
        "dataset": str(added.folder),
        "definition": definition.name,
        "added": added.new,
        "workloads": [{"uuid": workload.uuid, "axes": workload.axes} for workload in added.workloads],
    }
    return Report(lambda: lines, lambda: document)


def _listed(specs: dict[str, TensorSpec]) -> str:
    return ", ".join(f"{name}: {type_of(spec)}" for name, spec in specs.items())
