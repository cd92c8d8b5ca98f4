"""Time `harness dataset list`, start-up included, on a dataset whose workloads are repeated.

python -m scripts.bench.dataset DATASET [--times 10]
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.dataset.load import open_dataset
from harness.formats.flashinfer.trace import Trace

LIMIT_S = 1.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--times", type=int, default=10)
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.dataset)
    lines = [
        Trace(
            definition=definition.name,
            workload=workload.model_copy(update={"uuid": f"{copy}-{workload.uuid}"}),
        )
        for copy in range(arguments.times)
        for definition, workload in dataset.select()
    ]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(dataset.root / "definitions", Path(folder, "definitions"))
        Path(folder, "workloads").mkdir()
        Path(folder, "workloads/all.jsonl").write_text("\n".join(t.model_dump_json() for t in lines), "utf-8")
        seconds = []
        for _ in range(7):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "harness", "dataset", "list", folder], check=True, capture_output=True
            )
            seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds)
    print(f"{len(lines)} workloads: median {median:.2f} s, from {min(seconds):.2f} to {max(seconds):.2f} s")
    return median >= LIMIT_S


if __name__ == "__main__":
    sys.exit(main())
