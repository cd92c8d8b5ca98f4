"""Judges each KernelBench problem's reference as its own solution, and holds `official` to KernelBench's.

    python -m scripts.checks.kernelbench CHECKOUT [--levels 1 2 3] [--shrink] [--against [N]] [--only TEXT]

It prints a JSON line for each problem, and then a tally. `--shrink` sets the batch to 2 and halves large
constants, for a CPU; if the reference refuses those, it does only one of the two, or neither. `--against`
also judges a right, a slightly wrong and an all-zero answer, both here and by the checkout's own
`run_and_check_correctness`, which runs in this process and outside the sandbox; with N, for every Nth
problem. The exit status is 1 if the two disagree, or if a reference fails.
"""

import argparse
import ast
import functools
import json
import sys
import threading
import traceback
from collections import Counter
from pathlib import Path
from time import monotonic
from typing import Any
from unittest.mock import patch

import harness
from harness.dataset.constants import assigned, with_constants
from harness.dataset.threads import in_threads
from harness.formats.kernelbench.records import problem_files

LARGEST = 64
ANSWER = "class ModelNew(Model):\n    def forward(self, *x):\n        return super().forward(*x) * {}\n"
FACTORS = {"right": 1, "off": 1.001, "zeros": 0}
SEEDS = threading.Lock()  # the evaluator's are the whole process's


def shrinkings(source: str) -> list[dict[str, str]]:
    def small(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(small, value))
        return small(value // 2) if type(value) is int and value > LARGEST else value

    constants: dict[str, str] = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign):
            scope: dict[str, Any] = {}
            if not any(isinstance(node, ast.Name | ast.Call) for node in ast.walk(statement.value)):
                exec(compile(ast.Module([statement], []), "", "exec"), scope)  # arithmetic on literals
            constants |= {name: repr(small(scope[name])) for name in assigned(statement) if name in scope}
    batch = {"batch_size": "2"} if "batch_size" in constants else {}
    return [constants | batch, constants, batch] if batch else [constants, {}]


def upstream(checkout: Path, source: str, constants: dict[str, str], answer: str) -> bool:
    """Only the evaluator's functions are loaded, since its module imports clients for language models."""
    import torch

    tree = ast.parse((checkout / "src/kernelbench/eval.py").read_text())
    functions = "\n".join(ast.unparse(node) for node in tree.body if isinstance(node, ast.FunctionDef))
    theirs: dict[str, Any] = {"torch": torch, "traceback": traceback, "KernelExecResult": dict}
    theirs["print"] = functools.partial(print, file=sys.stderr)
    exec(f"from __future__ import annotations\n{functions}", theirs)
    scope: dict[str, Any] = {}
    exec(compile(with_constants(source, constants, "problem"), "problem", "exec"), scope)
    exec(answer, scope)
    device, models = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []
    theirs["set_seed"](42)
    given = [theirs["_process_input_tensor"](x, device) for x in scope["get_init_inputs"]()]
    for name in ("Model", "ModelNew"):
        theirs["set_seed"](42)
        models.append(scope[name](*given))
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda device: None
    with patch("torch.cuda.synchronize", wait):
        found = theirs["run_and_check_correctness"](*models, scope["get_inputs"], {}, 5, device=device)
    return bool(found["correctness"])


def judged(
    bench: harness.Bench,
    checkout: Path,
    path: Path,
    tries: list[dict[str, str]],
    timeout: float,
    against: bool,
) -> dict[str, Any]:
    """With the first of `tries` that the reference takes. An answer has our two verdicts, and then theirs."""
    started = monotonic()
    for constants in tries:
        flags: dict[str, Any] = {"dataset": str(path), "sets": [f"{k}={v}" for k, v in constants.items()]}
        flags |= {"timeout": timeout, "iterations": 2, "warmup": 0}
        (result,) = bench.evaluate("reference", trials=2, **flags).results
        if all(finding.code != "reference-error" for finding in result.findings):
            break
    row: dict[str, Any] = {"level": path.parent.name, "problem": path.stem, "verdict": result.verdict}
    row |= {"official": result.official, "findings": {f.code: f.message for f in result.findings}}
    if against and result.verdict == "pass":
        answers = [harness.Source(ANSWER.format(x), name=kind) for kind, x in FACTORS.items()]
        results = bench.evaluate(*answers, definition=path.stem, **flags).results
        with SEEDS:
            theirs = [upstream(checkout, path.read_text(), constants, answer.text) for answer in answers]
        row["answers"] = {
            answer.name: [ours.verdict, ours.official, passed]
            for answer, ours, passed in zip(answers, results, theirs, strict=True)
        }
    return row | {"set": constants, "seconds": round(monotonic() - started, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--levels", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--against", type=int, nargs="?", const=1, metavar="N")
    parser.add_argument("--only", default="", help="problems whose names hold this")
    parser.add_argument("--timeout", type=float, default=300)
    options = parser.parse_args()
    levels = [options.checkout / "KernelBench" / f"level{level}" for level in options.levels]
    paths = [path for level in levels for path in problem_files(level) if options.only in path.stem]
    sampled = paths[:: options.against] if options.against else []

    def row_of(path: Path) -> dict[str, Any]:
        tries = shrinkings(path.read_text()) if options.shrink else [{}]
        row = judged(bench, options.checkout, path, tries, options.timeout, path in sampled)
        print(json.dumps(row) + "\n", end="", flush=True)  # in one piece, since threads print
        return row

    with harness.Bench() as bench:
        rows = in_threads(row_of, paths)
    tally = Counter(row["verdict"] for row in rows)
    for _, official, theirs in (answer for row in rows for answer in row.get("answers", {}).values()):
        tally["agreed" if theirs == (official == "PASSED") else "disagreed"] += 1
    print(json.dumps(tally))
    return int(bool(tally["fail"] or tally["disagreed"]))


if __name__ == "__main__":
    sys.exit(main())
