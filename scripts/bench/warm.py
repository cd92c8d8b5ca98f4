"""Time an edit through an open Bench, beside the same through the command.

    python -m scripts.bench.warm [DATASET] [edit] [growth] [pytest]

edit    our decode entry on its smallest workload, edited anew for every run. Its kernel is the same, so it is
        compiled once. Edits come after a pause, as a person's or an agent's do, and then back to back
growth  500 evaluations, of which every tenth crashes and every fiftieth hangs: what the processes hold
pytest  what the plugin adds to a pytest run that does not use it
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import monotonic, sleep

import psutil

import harness

DECODE = "gdn_decode_qk4_v8_d128_k_last"
ENDINGS = {0: "os._exit(1)", 1: "raise ValueError", 2: "return x"}


def median_s(action: Callable[[], object], times: int, pause_s: float = 0) -> float:
    spans = []
    for _ in range(times):
        sleep(pause_s)
        start = monotonic()
        action()
        spans.append(monotonic() - start)
    return statistics.median(spans)


def edit(dataset: str, work: Path) -> None:
    packed = work / "entry.json"
    with harness.Bench(dataset) as bench:
        bench.pack("bundled", definition=DECODE, out=packed)
        listed = bench.list_dataset(definition=DECODE).to_dict()["workloads"]
        uuid = min(listed, key=lambda workload: workload["axes"]["batch_size"])["uuid"]

        def edited() -> Path:
            solution = json.loads(packed.read_text())
            (entry,) = (
                s for s in solution["sources"] if solution["spec"]["entry_point"].startswith(s["path"])
            )
            entry["content"] += "EDITED = True\n"
            packed.write_text(json.dumps(solution))
            return packed

        def command() -> None:
            arguments = ["evaluate", str(edited()), "--dataset", dataset, "--workload", uuid]
            subprocess.run(
                [sys.executable, "-m", "harness", *arguments], check=True, stdout=subprocess.DEVNULL
            )

        def method() -> None:
            bench.evaluate(edited(), workload=uuid).assert_passed()

        cold = median_s(command, 3)
        median_s(method, 2)
        for label, pause_s in (("after a pause", 1.5), ("back to back", 0)):
            warm = median_s(method, 5, pause_s)
            print(f"an edit {label}: {warm:.2f} s, {cold / warm:.1f}x sooner than the command's {cold:.2f} s")


def growth(_dataset: str, work: Path) -> None:
    (work / "reference.py").write_text("def run(x):\n    return x * 2\n")
    with harness.Bench(work / "data") as bench:
        bench.add_to_dataset(
            work / "data", name="double", reference=work / "reference.py", input="x:f32[n]", axis="n=256"
        )
        for number in range(1, 501):
            body = "time.sleep(99)" if number % 50 == 25 else ENDINGS.get(number % 10, "return x + x")
            source = harness.Source(
                f"import os, time\ndef run(x):  # {number}\n    {body}\n", definition="double"
            )
            report = bench.evaluate(source, trials=1, timeout=1 if "sleep" in body else 300)
            if report.passed != (body == "return x + x"):
                sys.exit(f"a wrong verdict:\n{report}")
            if number % 100 == 0 or number == 50:
                sleep(2)  # for the next run's spare
                gc.collect()
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                megabytes = sum(process.memory_info().rss for process in family) / 1e6
                descriptors = sum(process.num_fds() for process in family)
                print(
                    f"after {number}: {len(family)} processes, {descriptors} descriptors, {megabytes:.0f} MB"
                )


def pytest(_dataset: str, work: Path) -> None:
    (work / "test_nothing.py").write_text("def test():\n    assert 1 + 1 == 2\n")

    def run(plugin: str) -> float:
        command = [sys.executable, "-m", "pytest", "-p", plugin]
        return median_s(lambda: subprocess.run(command, cwd=work, check=True, stdout=subprocess.DEVNULL), 1)

    # So many, since one run's noise is larger than the difference.
    added = [run("harness.pytest_plugin") - run("no:harness.pytest_plugin") for _ in range(150)]
    print(f"the plugin adds {statistics.median(added) * 1e3:.0f} ms, the median of {len(added)} pairs")


def main() -> None:
    parts = {part.__name__: part for part in (edit, growth, pytest)}
    dataset = next((word for word in sys.argv[1:] if word not in parts), "bundled")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HARNESS_HOME"] = str(Path(folder, "home"))  # the user's own store stays as it is
        for name in [word for word in sys.argv[1:] if word in parts] or parts:
            Path(folder, name).mkdir()
            parts[name](dataset, Path(folder, name))


if __name__ == "__main__":
    main()
