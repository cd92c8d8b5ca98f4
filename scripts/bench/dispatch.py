"""What `harness.operator` adds to a call, outside the blocks and inside `harness.apply`.

    python -m scripts.bench.dispatch [--tensors 2]

The function and the solution take some tensors and a number, and return a copy of the first.
Each figure is the best of 5,000 runs of 100 calls, less that of the plain function.
The exit status is 1 if a target is missed.
"""

import argparse
import os
import runpy
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import harness

CALLS, RUNS, ROUNDS = 100, 100, 50  # runs short enough to fit between two turns of the scheduler
TARGETS_US = {"outside the blocks": 0.3, "apply, to a solution": 5.0, "apply, to the function": 5.0}


def microseconds(function: Callable[..., object], *arguments: object) -> float:
    names = {"function": function, "arguments": arguments}
    return min(timeit.repeat("function(*arguments)", globals=names, number=CALLS, repeat=RUNS)) / CALLS * 1e6


def measure(folder: Path, device: str, count: int) -> dict[str, float]:
    names = [f"w{index}" for index in range(1, count)]
    header = f"def run({', '.join(['x', *names, 'eps'])}):\n"
    (folder / "ref.py").write_text(f"{header}    return x.double().neg().neg().to(x.dtype)\n")  # slower
    (folder / "kernel.py").write_text(f"{header}    return x.clone()\n")
    inputs = ["x:bf16[M,576]", *(f"{name}:bf16[576]" for name in names), "eps=1e-5"]
    with harness.Bench(folder / "ops", device=device) as bench:
        bench.add_to_dataset(
            folder / "ops", name="first", reference=folder / "ref.py", inputs=inputs, axis="M=4"
        )
        bench.evaluate(folder / "kernel.py", definition="first").assert_passed()

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(*shape, 576, dtype=torch.bfloat16, device=device)

    plain = runpy.run_path(str(folder / "kernel.py"))["run"]
    marked, x, rest = harness.operator("first")(plain), ones(4), [*(ones() for _ in names), 1e-5]
    times: dict[str, list[float]] = {name: [] for name in ("plain", *TARGETS_US)}
    for _ in range(ROUNDS):  # in turns, so that a busy spell of the machine falls on all alike
        times["plain"].append(microseconds(plain, x, *rest))
        times["outside the blocks"].append(microseconds(marked, x, *rest))
        with harness.apply(folder / "ops") as used:
            marked(x, *rest)  # the check
            times["apply, to a solution"].append(microseconds(marked, x, *rest))
            times["apply, to the function"].append(microseconds(marked, ones(3), *rest))
        assert used.counts["kernel"] - 1 == used.fallbacks.total() == CALLS * RUNS, used
    return {name: min(times[name]) - min(times["plain"]) for name in TARGETS_US}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tensors", type=int, default=2)
    count, device = parser.parse_args().tensors, "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HARNESS_HOME"] = os.path.join(folder, "home")
        added = measure(Path(folder), device, count)
    print(f"{count} tensors on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    for name, time in added.items():
        print(f"{name:<24}{time:6.2f} µs  (target: under {TARGETS_US[name]:g})")
    return int(any(time >= TARGETS_US[name] for name, time in added.items()))


if __name__ == "__main__":
    sys.exit(main())
