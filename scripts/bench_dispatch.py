"""What `harness.operator` adds to a call, outside the blocks and inside `harness.apply`.

    python scripts/bench_dispatch.py

The function and the solution both return their first argument, of two tensors and a number, so that only the
dispatch is timed. Each figure is the best of 30 runs of 20,000 calls, less that of the plain function.
The exit status is 1 if a target is missed.
"""

import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import harness

CALLS, RUNS = 20_000, 30
TARGETS_US = {"outside the blocks": 0.3, "apply, to a solution": 5.0, "apply, to the function": 5.0}


def first(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x


def microseconds(function: Callable[..., object], *arguments: object) -> float:
    names = dict(zip(("f", "x", "weight", "eps"), (function, *arguments), strict=True))
    return min(timeit.repeat("f(x, weight, eps)", globals=names, number=CALLS, repeat=RUNS)) / CALLS * 1e6


def measure(folder: Path, device: str) -> dict[str, float]:
    # A solution must launch something to be timed on a GPU, and here it must not, so it stops once judged.
    (folder / "ref.py").write_text("def run(x, weight, eps):\n    return x * 1\n")
    (folder / "kernel.py").write_text(
        f"import os\nSERVING = os.getpid() == {os.getpid()}\n"
        "def run(x, weight, eps):\n    return x if SERVING else x * 1\n"
    )
    with harness.Bench(folder / "dataset", device=device) as bench:
        inputs = ["x:bf16[M,576]", "weight:bf16[576]", "eps=1e-5"]
        bench.add_to_dataset(
            folder / "dataset", name="first", reference=folder / "ref.py", inputs=inputs, axis="M=4"
        )
        bench.evaluate(folder / "kernel.py", definition="first").assert_passed()
    x, other, weight = (torch.ones(*n, 576, dtype=torch.bfloat16, device=device) for n in ([4], [4], []))
    marked = harness.operator("first")(first)
    plain = microseconds(first, x, weight, 1e-5)
    times = {"outside the blocks": microseconds(marked, x, weight, 1e-5)}
    with harness.apply(folder / "dataset") as used:
        marked(other, weight, 1e-5)  # or its first two outputs would look like one buffer, and be copied
        times["apply, to a solution"] = microseconds(marked, x, weight, 1e-5)
        times["apply, to the function"] = microseconds(marked, x[:3], weight, 1e-5)
    assert used.counts["kernel"] - 1 == used.fallbacks.total() == CALLS * RUNS, used
    return {name: time - plain for name, time in times.items()}


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HARNESS_HOME"] = os.path.join(folder, "home")
        added = measure(Path(folder), device)
    print(f"Tensors on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}")
    for name, time in added.items():
        print(f"{name:<24}{time:6.2f} µs  (target: under {TARGETS_US[name]:g})")
    return int(any(time >= TARGETS_US[name] for name, time in added.items()))


if __name__ == "__main__":
    sys.exit(main())
