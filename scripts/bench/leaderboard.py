"""Time `harness leaderboard` on a store of made-up results, in a folder that is then deleted.

python -m scripts.bench.leaderboard [--results 100000]
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.dataset.load import open_dataset
from harness.families import settings_for
from harness.results.store import Store
from harness.schema.contest import TRACKS
from harness.schema.result import Digests, Environment, Result
from harness.schema.solution import BuildSpec, Solution, SourceFile

WORKLOADS = 100
REPEATS = 5


def write_dataset(root: Path) -> None:
    definition = open_dataset("bundled").definitions[TRACKS["gdn"][0]]
    workloads = ({"uuid": f"w{n}", "axes": {"batch_size": n + 1}, "inputs": {}} for n in range(WORKLOADS))
    lines = (json.dumps({"definition": definition.name, "workload": workload}) for workload in workloads)
    for path, text in (
        ("definitions/d.json", definition.model_dump_json()),
        ("workloads/d.jsonl", "\n".join(lines)),
    ):
        (root / path).parent.mkdir(parents=True)
        (root / path).write_text(text, encoding="utf-8")


def fill_store(root: Path, count: int) -> None:
    """Every result is current and belongs to a ranked row, which is the most work."""
    dataset, noise = open_dataset(str(root)), random.Random(0)
    pairs = dataset.select()
    definition = pairs[0][0]
    known = Digests(definition=definition.digest, settings=settings_for(definition).digest)
    digests = [dataset.workload_digest(*pair) for pair in pairs]
    spec = BuildSpec(language="python", target_hardware=["cuda"], entry_point="k.py::run")
    with Store.open() as store, store.batch():
        for number in range(count // WORKLOADS):
            sources = [SourceFile(path="k.py", content=f"# {number}")]
            solution = Solution(
                name=f"s{number}",
                definition=definition.name,
                author=f"a{number % 50}",
                spec=spec,
                sources=sources,
            )
            for (_, workload), digest in zip(pairs, digests, strict=True):
                result = Result(
                    solution=solution.name,
                    definition=definition.name,
                    workload=workload.uuid,
                    axes=workload.axes,
                    verdict="pass",
                    official="PASSED",
                    latency_ms=noise.uniform(0.01, 0.02),
                    spread_ms=0.0002,
                    timer="cupti",
                    role="candidate" if number else "baseline",
                    settings=settings_for(definition),
                    environment=Environment(device="cuda:0", hardware="made up"),
                    digests=known.model_copy(update={"solution": solution.digest, "workload": digest}),
                )
                store.add(result, solution, workload, dataset=dataset.spec, revision=None)


def time_command(arguments: list[str]) -> tuple[float, float]:
    """Wall and CPU seconds of the whole process."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, "-m", "harness", *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=100_000)
    count = parser.parse_args().results
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HARNESS_HOME"] = scratch
        root = Path(scratch, "dataset")
        write_dataset(root)
        fill_store(root, count)
        print(f"{count:,} results; medians of {REPEATS} runs")
        for name, flags in {
            "terminal": [],
            "json": ["--json"],
            "html": ["--html", f"{scratch}/p.html"],
        }.items():
            runs = [time_command(["leaderboard", "--dataset", str(root), *flags]) for _ in range(REPEATS)]
            wall_s, cpu_s = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:9} {wall_s:.2f} s wall, {cpu_s:.2f} s CPU")


if __name__ == "__main__":
    main()
