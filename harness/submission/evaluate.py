"""Evaluating entries for a tag: what can fail quickly comes first, and all is built for the contest's GPU."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from harness.contest.rules import CAPABILITY, TARGET, is_contest_gpu
from harness.dataset.load import Dataset
from harness.dataset.sizes import span_sizes, tensor_bytes
from harness.evaluation import loop
from harness.evaluation.engine import Engine
from harness.evaluation.evaluate import Evaluation
from harness.evaluation.plan import plan
from harness.formats.solution import Solution
from harness.model.job import Job
from harness.model.problem import Problem
from harness.model.result import Result
from harness.solutions.entry import Entry


def evaluate(
    engine: Engine, dataset: Dataset, entries: Sequence[Entry], flags: Mapping[str, Any]
) -> Evaluation:
    """Every entry is built before any reference runs, and then each one's smallest workload goes first."""
    engine.head_start()
    solutions = [entry.solution for entry in entries]
    names = [solution.definition for solution in solutions]
    pairs = span_sizes(dataset.select(names)) if flags.get("quick") else dataset.select(names)
    by_size = sorted(pairs, key=lambda pair: tensor_bytes(*pair))
    smallest = [next(pair for pair in by_size if pair[0].name == name) for name in names]
    hardware = engine.backend.hardware or ""
    # A CPU compiles for the contest's GPU unasked, and that GPU for itself.
    other_gpu = not hardware.startswith("CPU:") and not is_contest_gpu(hardware)
    jobs = plan(dataset, pairs, solutions, flags=flags, compile_for=[TARGET] * other_gpu)
    jobs.sort(key=lambda job: (job.definition, job.workload) not in smallest)
    builds = [job.model_copy(update={"task": "build"}) for job in jobs[: len(entries)]]

    results = []
    if other_gpu and (cuda := [job for job in builds if _builds_without_gpu(job.solutions[0])]):
        with closing(Engine(None, ["cpu"], None, None)) as without_gpu:
            results = _run(without_gpu, cuda, dataset, entries)
    if len(builds) > 1:  # the first entry's own job starts with its build
        results = results or _run(engine, builds[1:], dataset, entries)
    results = results or _run(engine, jobs, dataset, entries)
    order = {(definition.name, workload.uuid): place for place, (definition, workload) in enumerate(pairs)}
    results.sort(key=lambda result: order[result.definition, result.workload])
    return Evaluation(dataset, results, not_run=len(pairs) - len(results), skipped=dataset.skipped(names))


def _builds_without_gpu(solution: Solution) -> bool:
    """Whether it is CUDA that can be built for the contest's GPU on any machine."""
    return _is_cuda(solution) and solution.spec.binding != "torch"


def check_environment(entries: Sequence[Entry]) -> Iterator[Problem]:
    """With these set, CUDA can build here that does not build for the contest."""
    for solution in filter(_is_cuda, (entry.solution for entry in entries)):
        target = "TORCH_CUDA_ARCH_LIST" if solution.spec.binding == "torch" else "TVM_FFI_CUDA_ARCH_LIST"
        harmless = {target: "{}.{}".format(*CAPABILITY), "NVCC_PREPEND_FLAGS": "", "NVCC_APPEND_FLAGS": ""}
        for name, value in harmless.items():
            if os.environ.get(name, "") not in ("", value):
                cause = f"${name} is set, and the contest builds {solution.name} for {TARGET} without it"
                yield Problem("build-flags", cause, "Unset it.")


def _is_cuda(solution: Solution) -> bool:
    return solution.spec.language in ("cpp", "cuda") and any(
        path.endswith(".cu") for path in solution.contents
    )


def _run(engine: Engine, jobs: Sequence[Job], dataset: Dataset, entries: Sequence[Entry]) -> list[Result]:
    """Of the builds, only one that fails has a result."""
    finished = loop.run(engine, jobs, dataset, entries, fail_fast=True)
    return [
        r for job, outcome in finished for r in outcome.results if job.task == "judge" or r.verdict == "fail"
    ]
