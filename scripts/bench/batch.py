"""Many candidates at once.

    python -m scripts.bench.batch [score] [evaluate] [growth] [servers] [clients]
                                  [--count N] [--plain] [--inexact] [--gpu-hang]

score    64 small, distinct Triton kernels and one that hangs, on four workloads with a timeout of 10 s, from
         opening a Bench to closing it, with empty caches. The target on a GPU with 16 cores: 30 s.
         Some are then timed again one at a time. The target: within 3%. A second such pass, while the
         first one's idle processes hold their memory, shows what other addresses alone do to a time
evaluate the same batch through `evaluate`, with no baseline
growth   the same batch at that size and at ten times it: seconds and peak memory
servers  the same batch through POST /evaluate, on `harness serve` and on `flashinfer-bench serve`
clients  16 clients send 1,000 candidates to `harness serve`, wrong ones, crashes and hangs among them

--plain makes the candidates torch code, for a machine with no GPU.
--inexact makes the kernels miss the reference in the last bits, which takes longer to judge.
--gpu-hang spins in a kernel, not in Python.
"""

import argparse
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any
from urllib.request import Request, urlopen

import psutil

import harness
from scripts.bench.sweep import write_dataset

TIMEOUT_S = 10
PLAIN = "def run(x):  # {number}\n    print('candidate {number}.', end='')\n    return x * 2\n"
TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def double_{number}(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    {spin}
    tl.store(y + at, tl.load(x + at, at < n) * {factor}, at < n)

def run(x):
    y = torch.empty_like(x)
    double_{number}[(triton.cdiv(x.numel(), {block}),)](x, y, x.numel(), {block})
    return y
"""
HANG = "def run(x):\n    while True:\n        pass\n"


def toy_dataset(work: Path) -> Path:
    tensor = {"shape": ["n"], "dtype": "float32"}
    definition = {"name": "double", "op_type": "toy", "axes": {"n": {"type": "var"}}}
    definition |= {
        "reference": "def run(x):\n    return x * 2\n",
        "inputs": {"x": tensor},
        "outputs": {"y": tensor},
    }
    sizes = (1 << 12, 1 << 15, 1 << 18, 1 << 20)
    workloads = [{"uuid": f"w{n}", "axes": {"n": n}, "inputs": {"x": {"type": "random"}}} for n in sizes]
    (root := work / "data").mkdir()
    write_dataset(root, definition, workloads)
    return root


def candidates(count: int, given: argparse.Namespace) -> list[str]:
    """The one that hangs is last."""
    text, factor = PLAIN if given.plain else TRITON, 2 + 2**-20 * given.inexact
    right = [
        text.format(number=number, block=256 << number % 4, spin="", factor=factor) for number in range(count)
    ]
    spin = "while tl.load(x, volatile=True) < 1e30:\n        pass"
    return [*right, TRITON.format(number="spins", block=256, spin=spin, factor=2) if given.gpu_hang else HANG]


def family_mb(process: psutil.Process) -> float:
    """Pages that processes share count once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total / 1e6


@contextmanager
def sampled(process: psutil.Process) -> Iterator[list[float]]:
    samples, over = [family_mb(process)], threading.Event()

    def sample() -> None:
        while not over.wait(2):
            samples.append(family_mb(process))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        over.set()
        thread.join()


def last_to_middle(sources: list[str]) -> list[str]:
    return [*sources[: len(sources) // 2], sources[-1], *sources[len(sources) // 2 : -1]]


def scored(dataset: Path, sources: list[str]) -> tuple[float, Any]:
    sources, start = last_to_middle(sources), monotonic()

    def progress(done: int, total: int, _definition: str) -> None:
        if done % 10 == 0:
            print(f"{monotonic() - start:.1f} s: {done} of {total} jobs", file=sys.stderr)

    with harness.Bench(dataset, on_progress=progress) as bench:
        scores = list(bench.score(sources, timeout=TIMEOUT_S))
    seconds, hung = monotonic() - start, scores.pop(len(sources) // 2)
    for score in [s for s in scores if not s.reward] + [hung] * (hung.verdict != "fail"):
        print(f"unexpected: {score.feedback}")
    return seconds, scores


def score(work: Path, given: argparse.Namespace) -> None:
    dataset, sources = toy_dataset(work), candidates(given.count, given)
    seconds, scores = scored(dataset, sources)
    print(
        f"{len(sources)} candidates on {scores[0].results[0].environment.hardware}: {seconds:.1f} s",
        flush=True,
    )
    numbers = range(0, given.count, max(given.count // 8, 1))
    batched = [result.latency_ms for number in numbers for result in scores[number].results]
    with harness.Bench(dataset) as first, harness.Bench(dataset) as second:
        alone, again = (
            [
                result.latency_ms
                for number in numbers
                for result in bench.evaluate(harness.Source(sources[number]), definition="double").results
            ]
            for bench in (first, second)
        )
    for row in zip(batched, alone, again, strict=True):
        print("µs in the batch, alone and alone again:", *(f"{1e3 * (ms or math.nan):.2f}" for ms in row))
    for name, times in (("in the batch", batched), ("alone again", again)):
        changes = [a / b - 1 for a, b in zip(times, alone, strict=True) if a and b]
        sizes = sorted(map(abs, changes))
        print(
            f"{name}, over alone: {sum(size <= 0.03 for size in sizes)} of {len(times)} within 3%, "
            f"median {statistics.median(sizes):.1%}, worst {sizes[-1]:.1%}, "
            f"mean with signs {statistics.fmean(changes):+.1%}"
        )


def evaluate(work: Path, given: argparse.Namespace) -> None:
    dataset, sources = toy_dataset(work), map(harness.Source, last_to_middle(candidates(given.count, given)))
    start = monotonic()
    with harness.Bench(dataset) as bench:
        results = bench.evaluate(*sources, definition="double", timeout=TIMEOUT_S).results
    timed = sum(bool(result.latency_ms) for result in results)
    print(
        f"evaluate: {monotonic() - start:.1f} s, {timed} of {4 * given.count} passed with a time", flush=True
    )


def growth(work: Path, given: argparse.Namespace) -> None:
    dataset = toy_dataset(work)
    for count in (given.count, 10 * given.count):
        os.environ["HARNESS_HOME"] = str(work / f"home-{count}")
        with sampled(psutil.Process()) as samples:
            seconds, _ = scored(dataset, candidates(count, given))
        print(f"{count + 1} candidates: {seconds:.0f} s, at most {max(samples):.0f} MB", flush=True)


def ask(address: str, path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(address + path, data, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def submit(address: str, source: str) -> str:
    spec = {"language": "python", "target_hardware": ["cuda"], "entry_point": "kernel.py::run"}
    solution = {"name": "candidate", "definition": "double", "author": "benchmark"}
    files = [{"path": "kernel.py", "content": source}]
    whole = solution | {"spec": spec | {"destination_passing_style": False}, "sources": files}
    return ask(address, "/evaluate", {"solution": whole})["task_id"]


@contextmanager
def serving(command: list[str], prefix: str = "") -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}{prefix}"
    with psutil.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask(address, "/health")
                    break
                sleep(0.1)
            yield address, server
        finally:
            with suppress(OSError):
                ask(address, "/shutdown", {})


def ours(dataset: Path, *flags: str) -> Any:
    token = os.environ["HARNESS_TOKEN"] = os.urandom(16).hex()
    return serving([sys.executable, "-m", "harness", "serve", "--dataset", str(dataset), *flags], f"/{token}")


def servers(work: Path, given: argparse.Namespace) -> None:
    dataset, limit = toy_dataset(work), ["--timeout", str(TIMEOUT_S)]
    peer = serving(["flashinfer-bench", "serve", "--local", str(dataset), *limit])
    for name, server in (("harness", ours(dataset, *limit)), ("flashinfer-bench", peer)):
        start = monotonic()
        try:
            with server as (address, _):
                queued = [submit(address, source) for source in candidates(given.count, given)]
                tasks = ask(address, "/tasks/batch", {"task_ids": queued, "timeout": 3600})
        except OSError as error:
            sys.exit(f"{name} serve did not run: {error}")
        passed = sum(t["evaluation"]["status"] == "PASSED" for task in tasks for t in task["traces"] or ())
        print(
            f"{name} serve: {monotonic() - start:.1f} s, {passed} of {4 * given.count} traces passed",
            flush=True,
        )


def clients(work: Path, _given: argparse.Namespace) -> None:
    def is_answered(number: int) -> bool:
        """With its own log, and the status that it has earned."""
        ending, status = "return x * 2", "PASSED"
        if number % 100 == 50:
            ending, status = "while True: pass", "TIMEOUT"
        elif number % 10 < 2:
            ending, status = [("return x * 3", "INCORRECT_NUMERICAL"), ("os.abort()", "RUNTIME_ERROR")][
                number % 10
            ]
        source = "import os\n" + PLAIN.format(number=number).replace("return x * 2", ending)
        task = ask(address, f"/tasks/{submit(address, source)}?timeout=3600")
        found = [trace["evaluation"] for trace in task["traces"] or ()]
        right = [e["status"] == status and f"candidate {number}." in e["log"] for e in found]
        return right == [True] * (1 if status == "TIMEOUT" else 4)

    start, flags = monotonic(), ("--timeout", "5", "--trials", "1")
    with ours(toy_dataset(work), *flags) as (address, server), sampled(server) as samples:  # noqa: SIM117
        with ThreadPoolExecutor(16) as threads:
            right = sum(threads.map(is_answered, range(1000)))
    fifths = [
        statistics.median(samples[n * len(samples) // 5 : (n + 1) * len(samples) // 5]) for n in range(5)
    ]
    print(f"{right} of 1000 got their own answer, in {monotonic() - start:.0f} s")
    print("median MB in each fifth of the time:", *(f"{megabytes:.0f}" for megabytes in fifths))


def main() -> None:
    parts = {part.__name__: part for part in (score, evaluate, growth, servers, clients)}
    parser = argparse.ArgumentParser(usage=__doc__.replace("%", "%%"))
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--gpu-hang", action="store_true")
    parser.add_argument("--inexact", action="store_true")
    given = parser.parse_args()
    for name in given.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HARNESS_HOME"] = str(Path(folder, "home"))  # the user's own store stays as it is
            parts[name](Path(folder), given)


if __name__ == "__main__":
    main()
