"""Time whole runs of `harness evaluate`, as a user waits for them.

    python -m scripts.bench.sweep DATASET [sweep] [dsa] [tie] [repeat] [official] [defaults] [warm] [scaling]

sweep     our Gated DeltaNet entries with an empty reference cache, with a full one, and with --quick
dsa       the same for the indexer, and for sparse attention
tie       our Gated DeltaNet entries against themselves, as candidate and as baseline
repeat    five sweeps against FlashInfer: how far the scores differ
official  ten prefill workloads, beside flashinfer-bench's `run` with the contest's settings and,
          as there, a process per workload
defaults  the same with no flags to `run`, and its 10 warm-ups and 50 iterations for us too; it is
          stopped at 55 times our time with a full cache, so its figure is a lower bound
warm      as official, with ours through an open Bench and an edit before every run; `run` is
          stopped at 102 times our time
scaling   time and peak memory for 30 and 300 small workloads; needs no GPU and ignores DATASET
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import psutil

import harness
from harness.dataset.load import open_dataset
from scripts.dataset.dsa_definitions import ATTENTION, INDEXER
from scripts.dataset.gdn_definitions import DECODE, PREFILL

GDN = ("--definition", DECODE, "--definition", PREFILL)
CONTEST_FLAGS = ["--warmup-runs", "1", "--iterations", "5", "--use-isolated-runner"]
HARNESS = [sys.executable, "-m", "harness"]


def evaluate(*arguments: object) -> tuple[float, dict[str, Any]]:
    """Seconds from start to exit, and the JSON. Everything must pass."""
    start = monotonic()
    done = subprocess.run([*HARNESS, "evaluate", *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"evaluate {arguments} exited with {done.returncode}")
    return monotonic() - start, json.loads(done.stdout)


def clear_references() -> None:
    subprocess.run(
        [*HARNESS, "cache", "clear", "references", "digests"], check=True, stdout=subprocess.DEVNULL
    )


def sweep(dataset: Path, _work: Path, chosen: Sequence[str] = GDN) -> None:
    evaluate("bundled", "--dataset", dataset, *chosen, "--quick")  # compiles the kernels, small and large
    clear_references()
    for label, flags in (("empty cache", []), ("full cache", []), ("--quick", ["--quick"])):
        seconds, document = evaluate("bundled", "--dataset", dataset, *chosen, *flags)
        print(f"{label}: {document['summary']['total']} workloads in {seconds:.1f} s")


def dsa(dataset: Path, work: Path) -> None:
    for name in (INDEXER, ATTENTION):
        print(name)
        sweep(dataset, work, ("--definition", name))


def tie(dataset: Path, _work: Path) -> None:
    """The two swap places from trial to trial, so one run covers both orders."""
    _, document = evaluate("bundled", "--dataset", dataset, *GDN, "--baseline", "bundled")
    speedups = [result["speedup"] for result in document["results"]]
    scores = [f"{score['score']:.4f}" for score in document["summary"]["scores"]]
    print(f"against itself: scores {', '.join(scores)}; workloads {min(speedups):.3f} to {max(speedups):.3f}")


def repeat(dataset: Path, _work: Path) -> None:
    runs = [
        evaluate("bundled", "--dataset", dataset, *GDN, "--baseline", "bundled:flashinfer")[1]
        for _ in range(5)
    ]
    for group in zip(*(run["summary"]["scores"] for run in runs), strict=True):
        scores = [score["score"] for score in group]
        listed = " ".join(f"{score:.3f}" for score in scores)
        print(f"{group[0]['definition']}: scores {listed}, range {max(scores) / min(scores) - 1:.1%}")


def official(dataset: Path, work: Path) -> None:
    ours = time_ten(dataset, work)
    time_official(work, ours, CONTEST_FLAGS)


def warm(dataset: Path, work: Path) -> None:
    solution, edited, spans = json.loads(write_ten(dataset, work).read_text()), work / "edited.json", []
    with harness.Bench(work) as bench:
        for number in range(7):  # the first compiles, and fills the reference cache
            note = {"path": "edit.py", "content": f"EDIT = {number}\n"}
            edited.write_text(json.dumps(solution | {"sources": [*solution["sources"], note]}))
            sleep(1.5)
            start = monotonic()
            bench.evaluate(edited).assert_passed()
            spans.append(monotonic() - start)
    ours = statistics.median(spans[2:])
    print(f"ours: {spans[0]:.1f} s, then {ours:.2f} s, from {min(spans[2:]):.2f} to {max(spans[2:]):.2f}")
    time_official(work, (spans[0], ours), CONTEST_FLAGS, limit_s=102 * ours)


def defaults(dataset: Path, work: Path) -> None:
    ours = time_ten(dataset, work, "--warmup", "10", "--iterations", "50")
    time_official(work, ours, [], limit_s=55 * ours[1])


def write_ten(dataset: Path, work: Path) -> Path:
    """Make `work` a dataset of ten workloads and our entry, whose file is returned."""
    opened = open_dataset(str(dataset))
    ordered = sorted(opened.workloads[PREFILL], key=lambda workload: workload.axes["total_seq_len"])
    chosen = ordered[4::10]  # the middle of each tenth
    write_dataset(work, opened.definitions[PREFILL].model_dump(), [w.model_dump() for w in chosen])
    (work / "blob").symlink_to(opened.root / "blob")
    packed = work / "solutions" / "ours.json"
    packed.parent.mkdir()
    entry = Path(__file__).parents[2] / "solution" / "gdn_prefill.toml"
    subprocess.run([*HARNESS, "pack", entry, "--out", packed], check=True, stdout=subprocess.DEVNULL)
    print(f"tokens {[w.axes['total_seq_len'] for w in chosen]}")
    return packed


def time_ten(dataset: Path, work: Path, *flags: str) -> tuple[float, float]:
    """Our seconds with an empty and a full cache."""
    packed = write_ten(dataset, work)
    evaluate(packed, "--dataset", work)  # compiles the kernels, for both tools
    clear_references()
    empty, *again = (evaluate(packed, "--dataset", work, *flags)[0] for _ in range(6))
    full = statistics.median(again)
    print(f"ours: {empty:.1f} s empty; {full:.2f} s full, the median of {min(again):.2f} to {max(again):.2f}")
    return empty, full


def time_official(
    work: Path, ours: tuple[float, float], flags: Sequence[str], limit_s: float | None = None
) -> None:
    program = [sys.executable, "-u", "-c", "from flashinfer_bench.cli.main import cli; cli()"]
    with tempfile.TemporaryFile("w+") as file:
        start = monotonic()
        run = psutil.Popen([*program, "run", "--local", str(work), *flags], stdout=file, stderr=file)
        with suppress(psutil.TimeoutExpired):
            run.wait(limit_s)
        theirs, stopped = monotonic() - start, run.is_running()
        left = [*run.children(recursive=True), run] if stopped else []
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=10)  # so that the next part has the GPU to itself
        file.seek(0)
        log = file.read()
    statuses = re.findall(r"for workload \S+: ([A-Z_]+)", log)  # it exits with 0 whatever they are
    if set(statuses) != {"PASSED"} or not (stopped or len(statuses) == 10):
        sys.exit(f"{log}\nofficial: not all passed, so its {theirs:.1f} s compare with nothing")
    lead = f"stopped with {len(statuses)} of 10 done, so more than " if stopped else ""
    print(f"official: {lead}{theirs:.1f} s, {theirs / ours[0]:.1f}x and {theirs / ours[1]:.1f}x ours")


def scaling(_dataset: Path, work: Path) -> None:
    tensor = {"shape": ["n"], "dtype": "float32"}
    source = "def run(x):\n    return x * 2\n"
    definition = {"name": "double", "op_type": "toy", "axes": {"n": {"type": "var"}}, "reference": source}
    (work / "double.py").write_text(source)
    for count in (30, 300):
        workloads = [{"uuid": f"w{i}", "axes": {"n": 250_000 + i % 30}, "inputs": {}} for i in range(count)]
        write_dataset(work, definition | {"inputs": {"x": tensor}, "outputs": {"y": tensor}}, workloads)
        command = [*HARNESS, "evaluate", work / "double.py", "--definition", "double", "--dataset", work]
        start, peak = monotonic(), 0
        run = psutil.Popen([*map(str, command), "--device", "cpu"], stdout=subprocess.DEVNULL)
        while run.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [run, *run.children(recursive=True)]))
            sleep(0.1)
        print(
            f"{count} workloads: {monotonic() - start:.1f} s, peak {peak / 1e6:.0f} MB, exit {run.returncode}"
        )


def write_dataset(root: Path, definition: dict[str, Any], workloads: Sequence[dict[str, Any]]) -> None:
    for part in ("definitions", "workloads"):
        shutil.rmtree(root / part, ignore_errors=True)
        (root / part).mkdir()
    (root / "definitions" / "one.json").write_text(json.dumps(definition))
    lines = (
        json.dumps({"definition": definition["name"], "workload": workload}) + "\n" for workload in workloads
    )
    (root / "workloads" / "one.jsonl").write_text("".join(lines))


def main() -> None:
    parts = {part.__name__: part for part in (sweep, dsa, tie, repeat, official, defaults, warm, scaling)}
    if len(sys.argv) < 2 or not parts.keys() >= set(sys.argv[2:]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HARNESS_HOME"] = str(
            Path(folder, "home")
        )  # the user's own store and cache stay as they are
        for name in sys.argv[2:] or parts:
            Path(folder, name).mkdir()
            parts[name](Path(sys.argv[1]).absolute(), Path(folder, name))


if __name__ == "__main__":
    main()
