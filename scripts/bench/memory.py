"""Peak memory, over all processes, of `harness evaluate` on y = 2x on a CPU. Linux only.

python -m scripts.bench.memory [--megabytes 102 1020] [--trials 3]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

LIMIT_GB = 1.5  # for each 102 MB of input
WIDTH = 64
SOURCE = "def run(x):\n    return x * 2\n"


def write_project(folder: Path, rows: int) -> None:
    matrix = {"shape": ["rows", "width"], "dtype": "float32"}
    definition = {
        "name": "double",
        "op_type": "elementwise",
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": WIDTH}},
        "inputs": {"x": matrix},
        "outputs": {"y": matrix},
        "reference": SOURCE,
    }
    workload = {"definition": "double", "workload": {"uuid": "large", "axes": {"rows": rows}, "inputs": {}}}
    for name, record in (("definitions/double.json", definition), ("workloads/double.jsonl", workload)):
        (folder / name).parent.mkdir()
        (folder / name).write_text(json.dumps(record), "utf-8")
    (folder / "kernel.py").write_text(SOURCE, "utf-8")


def resident_bytes(root: psutil.Process) -> int:
    """Pages that several processes share, as libraries' are, count once for each."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def peak_gb(megabytes: float, trials: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), max(1, round(megabytes * 1e6 / (4 * WIDTH))))
        flags = ["--dataset", ".", "--definition", "double", "--device", "cpu", "--timeout", "3600"]
        run = psutil.Popen(
            [sys.executable, "-m", "harness", "evaluate", "kernel.py", *flags, f"--trials={trials}"],
            cwd=folder,
            env=os.environ | {"HARNESS_HOME": f"{folder}/home"},
            stdout=subprocess.DEVNULL,
        )
        peak = 0
        while run.poll() is None:
            peak = max(peak, resident_bytes(run))
            time.sleep(max(0.01, megabytes / 5000))  # less than it takes to fill a copy
    if run.returncode:
        sys.exit(f"evaluate exited with status {run.returncode}")
    return peak / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[102, 1020])
    parser.add_argument("--trials", type=int, default=3)
    arguments = parser.parse_args()
    idle_gb, met = peak_gb(0, arguments.trials), True
    print(f"{'no':>7} input: {idle_gb:.2f} GB", flush=True)
    for megabytes in arguments.megabytes:
        peak = peak_gb(megabytes, arguments.trials)
        copies = (peak - idle_gb) * 1e3 / megabytes
        print(f"{megabytes:4.0f} MB input: {peak:.2f} GB, which adds {copies:.1f} copies of it", flush=True)
        met &= peak <= LIMIT_GB * max(1, megabytes / 102)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
