"""Per-token statistics of one workload's output."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from harness.commands.stats import Stats
from harness.dataset.load import Dataset
from harness.dataset.sizes import Pair
from harness.engine import loop
from harness.engine.engine import Engine
from harness.engine.plan import plan
from harness.schema.errors import InputError, suggest
from harness.schema.problem import Problem
from harness.schema.result import Finding
from harness.solutions.resolve import resolve_entries

log = logging.getLogger("harness")


@dataclass(frozen=True)
class Description:
    skipped: list[Problem]
    title: str
    heads: int | None  # rows per token, if there is a row for each head
    columns: dict[str, list[float]]  # empty if the reference gave no output
    boundaries: list[int]
    findings: list[Finding]
    exit_status: int


def describe(engine: Engine, options: Stats) -> Description:
    dataset = engine.dataset(options.dataset)
    definition, workload = pair = _one_workload(dataset, options.definitions, options.workload)
    names = list(definition.outputs)
    if (output := options.output or names[0]) not in names:
        remedy = suggest(output, names, f"It has {', '.join(names)}.")
        raise InputError(f"{definition.name} has no output {output!r}", remedy=remedy)
    solutions = (
        [e.solution for e in resolve_entries([options.solution], dataset, [definition.name])]
        if options.solution
        else []
    )
    if len(solutions) > 1:
        cause = f"holds {len(solutions)} solutions for {definition.name}"
        raise InputError(cause, path=str(options.solution), remedy="Name one.")
    jobs = plan(dataset, [pair], solutions, (), options.settings, task="describe", per_head=options.per_head)
    if jobs[0].fault:
        raise InputError(jobs[0].fault)
    ((_, outcome),) = loop.run(engine, jobs, dataset)
    log.info(f"Dataset: {dataset.label}; workload {workload.uuid}")

    reference = outcome.reference
    ours = next((s for s in reference.statistics if s.output == output), None)
    theirs = next((s for found in outcome.statistics.values() for s in found if s.output == output), None)
    fields = [
        "std",
        *["mean"] * options.mean,
        *["max_abs"] * options.max_abs,
        *["nonfinite"] * options.nonfinite,
    ]
    columns = {name: getattr(ours, name) for name in fields} if ours else {}
    if ours and theirs:
        columns |= {f"solution_{name}": getattr(theirs, name) for name in fields} | {
            "error": theirs.error or []
        }
    failed = any(result.verdict == "fail" for result in outcome.results)
    return Description(
        dataset.skipped([definition.name], [workload.uuid]),
        f"{output} of {definition.name}, workload {workload.uuid[:8]}",
        ours.heads if ours and options.per_head else None,
        columns,
        reference.boundaries,
        outcome.results[0].findings if solutions else reference.findings,
        1 if failed else 3 if not ours or (solutions and not theirs) else 0,
    )


def _one_workload(dataset: Dataset, definitions: Sequence[str], prefix: str) -> Pair:
    pairs = dataset.select(definitions, [prefix])
    if len(pairs) > 1:
        examples = ", ".join(f"{workload.uuid} ({definition.name})" for definition, workload in pairs[:3])
        remedy = f"Give more of the uuid, or --definition. They include {examples}."
        raise InputError(f"{len(pairs)} workloads start with {prefix!r}", path=dataset.label, remedy=remedy)
    return pairs[0]
