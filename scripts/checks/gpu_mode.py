"""Judges each GPU MODE task's reference, its example submissions unchanged, and a wrong submission.

    python -m scripts.checks.gpu_mode CHECKOUT [--workload PREFIX ...] [--against] [--only TEXT] [--timeout S]

It prints a JSON line for each submission, and then a tally. `--workload test-0` suits a CPU. `--against`
also gives the tests to the task's own evaluator, which needs a GPU and runs outside the sandbox. The exit
status is 1 if the two disagree, if a reference fails, or if the wrong submission, which halves every output
and adds 1, passes.
"""

import argparse
import importlib
import inspect
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import harness
from harness.dataset.threads import in_threads
from harness.formats.gpu_mode.models import TaskYml, read_yaml
from harness.formats.gpu_mode.records import TASK, task_folders

RIGHT = "from reference import ref_kernel as custom_kernel\n"
WRONG = """\
import torch
from reference import ref_kernel
from torch.utils._pytree import tree_map_only


def custom_kernel(data):
    return tree_map_only(torch.Tensor, lambda x: (x / 2 + 1).to(x.dtype), ref_kernel(data))
"""


def submissions(folder: Path) -> dict[str, str]:
    """Their texts, by name."""
    patterns = ("submission.py", "submissions/*.py", "solutions/*/*.py")
    examples = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    names = ["-".join(path.relative_to(folder).with_suffix("").parts) for path in examples]
    return {"right": RIGHT, "wrong": WRONG} | dict(zip(names, map(Path.read_text, examples), strict=True))


def upstream(folder: Path, text: str, tests: Sequence[int]) -> bool:
    """Whether it passes those tests by the evaluator's `run_testing`. Call it in a process of its own."""
    task = read_yaml(folder / TASK, TaskYml)
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as place:
        for file in task.files:
            if (folder / file.source).is_file():
                shutil.copy(folder / file.source, Path(place, file.name))
        Path(place, "submission.py").write_text(text)
        sys.path.insert(0, place)
        try:
            evaluator = importlib.import_module(Path(str(task.config["main"])).stem)
            importlib.import_module("utils").set_seed(42)
            given = {
                "logger": SimpleNamespace(log=lambda *_: None),
                "pool": SimpleNamespace(apply=lambda function, arguments: function(*arguments)),
                "tests": [evaluator.TestCase(args=dict(task.tests[n]), spec="") for n in tests],
            }
            wanted = inspect.signature(evaluator.run_testing).parameters
            return bool(evaluator.run_testing(*(given[name] for name in wanted)) == 0)
        except Exception as error:  # which ends its run, too
            print(f"{folder}: the evaluator raised {error!r}"[:400], file=sys.stderr)
            return False


def judged(
    bench: harness.Bench, folder: Path, texts: dict[str, str], against: bool, **flags: Any
) -> Iterator[dict[str, Any]]:
    """A row for each. `agreed` is about the tests, and only where ours could judge them."""
    sources = [harness.Source(text, name=name) for name, text in texts.items()]
    everyone = bench.evaluate(*sources, dataset=str(folder), definition=folder.name, **flags).results
    tests = sorted(
        {int(r.workload.removeprefix("test-")) for r in everyone if r.workload.startswith("test-")}
    )
    asked = [
        name
        for name in texts
        if against and tests and all(r.official for r in everyone if r.solution == name)
    ]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:  # one may change torch's settings
        theirs = {name: pool.submit(upstream, folder, texts[name], tests).result() for name in asked}
    for name in texts:
        results = [result for result in everyone if result.solution == name]
        row: dict[str, Any] = {"task": f"{folder.parent.name}/{folder.name}", "solution": name}
        row |= Counter(result.verdict for result in results)
        if name in theirs:
            ours = all(r.official == "PASSED" for r in results if r.workload.startswith("test-"))
            row |= {"upstream": theirs[name], "agreed": ours == theirs[name]}
        yield row | {"findings": {f.code: f.message[:300] for result in results for f in result.findings}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--workload", nargs="+", default=[])
    parser.add_argument("--against", action="store_true")
    parser.add_argument("--only", default="", help="tasks whose folders hold this")
    parser.add_argument("--timeout", type=float, default=300)
    options = parser.parse_args()
    flags = {"workloads": options.workload, "timeout": options.timeout, "iterations": 2, "warmup": 0}
    folders = [folder for folder in task_folders(options.checkout) if options.only in str(folder)]
    tally = Counter[str]()

    def rows_of(folder: Path) -> list[dict[str, Any]]:
        rows = list(judged(bench, folder, submissions(folder), options.against, **flags))
        print("".join(json.dumps(row) + "\n" for row in rows), end="", flush=True)
        return rows

    with harness.Bench() as bench:
        for row in chain.from_iterable(in_threads(rows_of, folders)):
            kind = row["solution"] if row["solution"] in ("right", "wrong") else "example"
            tally[f"{kind} {next(v for v in ('fail', 'invalid', 'error', 'pass') if v in row)}"] += 1
            tally.update(["agreed" if row["agreed"] else "disagreed"] if "agreed" in row else [])
    print(json.dumps(tally))
    return int(bool(tally["right fail"] or tally["wrong pass"] or tally["disagreed"]))


if __name__ == "__main__":
    sys.exit(main())
