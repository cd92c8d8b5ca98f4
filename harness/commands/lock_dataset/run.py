"""Writing a lock file, and saying what it records."""

from pathlib import Path

from harness.commands.lock_dataset import LockDataset
from harness.dataset.revisions.lock import lock_text, require_lock_target, whole_snapshot
from harness.dataset.revisions.snapshot import DatasetSnapshot
from harness.engine.engine import Engine
from harness.engine.revisions import Recorder, entrants_of
from harness.files.text import counted
from harness.files.writing import replacing
from harness.render.datasets import identity, problems_json
from harness.render.report import Report
from harness.schema.errors import InputError
from harness.schema.problem import Problem


def lock(engine: Engine, options: LockDataset) -> DatasetSnapshot:
    if options.no_run and options.solutions:
        raise InputError("a SOLUTION cannot be recorded with --no-run", remedy="Leave one of them out.")
    require_lock_target(options.out)
    dataset = engine.dataset(options.dataset)
    definitions, _ = dataset.selection(options.definitions)
    entrants = entrants_of(options.solutions, dataset, options.definitions)
    snapshot = whole_snapshot(dataset, [definition.name for definition in definitions])
    with replacing(options.out) as file:
        if not options.no_run:
            recorder = Recorder(engine, options.settings)
            recorder.references(snapshot, snapshot.entries)
            recorder.solutions(snapshot, snapshot.entries, entrants)
        file.write(lock_text(snapshot, list(options.definitions), options.seed or 0))
    return snapshot


def report(snapshot: DatasetSnapshot, out: Path) -> Report:
    assert snapshot.dataset
    observations = [(entry, entry.observed) for entry in snapshot.entries if entry.observed]
    skipped = [
        snapshot.dataset.placed(
            Problem("not-judged", f"could not be run: {observed.trouble}"), *snapshot.pair(entry)
        )
        for entry, observed in observations
        if observed.trouble
    ]
    invalid = sum(observed.verdict == "invalid" for _, observed in observations)
    failed = sum(run.verdict == "fail" for _, observed in observations for run in observed.solutions.values())
    lines = [f"Wrote {out}: {counted(len(snapshot.entries), 'workload')} of {snapshot.label}."]
    if invalid or failed:
        lines.append(f"It records {counted(invalid, 'invalid workload')} and {counted(failed, 'failure')}.")
    counts = {"workloads": len(snapshot.entries), "invalid": invalid, "failed": failed}
    document = identity(snapshot) | {"file": str(out), **counts, "problems": problems_json(skipped)}
    return Report(lambda: lines, lambda: document, 0, skipped)
