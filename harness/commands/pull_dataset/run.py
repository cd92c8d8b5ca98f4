"""Fetching a selection's files, and saying what is here now."""

from harness.commands.pull_dataset import PullDataset
from harness.dataset.load import Dataset
from harness.files.text import counted, size
from harness.render.datasets import identity, problems_json
from harness.render.report import Report


def pull(dataset: Dataset, options: PullDataset) -> Report:
    pairs = dataset.select(options.definitions, options.workloads)
    dataset.fetch(workload for _, workload in pairs)
    if not (options.definitions or options.workloads):
        dataset.traces()
    files, problems = set(), list(dataset.problems)
    for definition, workload in pairs:
        found = dataset.fit(definition, workload)
        files |= {tensor.file for tensor in found.tensors.values()}
        problems += [problem for problem in found.problems if problem.code == "blob"]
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
