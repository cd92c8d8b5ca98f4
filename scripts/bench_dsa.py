"""Time sparse attention and the top-k indexer beside the open libraries, on a Hopper GPU.

    pip install flashinfer-python vllm sglang
    python scripts/bench_dsa.py DATASET [--csv FILE]

vLLM brings FlashAttention-3, FlashMLA and DeepGEMM; a library that is not installed is left out, and named.
Each peer plans and rearranges its inputs untimed, and replays a CUDA graph. Ours is called plainly. Times are
medians by the contest's timer (cold L2), and a speedup is over the best peer for that workload.
Exits 1 if a peer disagrees with ours or a speed target is missed.
"""

import argparse
import csv
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import dsa_peers
import torch
from bench_prefill import graphed
from dsa_definitions import ATTENTION, INDEXER
from safetensors import safe_open
from torch import Tensor

from harness.dataset.load import open_dataset
from harness.families import settings_for
from harness.families.tensors import family_of
from harness.formats.errors import InputError
from harness.formats.workload import SafetensorsInput, ScalarInput
from harness.gpu.timing import measure
from harness.judge.tensors import torch_dtype
from harness_kernels.dsa import sparse_attention, topk_indexer

ROUNDS = 3


def outputs_agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= 0.01 * ours.float().norm())


def choices_agree(ours: Tensor, theirs: Tensor) -> bool:
    """DeepGEMM's FP8 sums may swap a few tokens at the cut."""
    return all(int((~torch.isin(a, b)).sum()) <= 4 for a, b in zip(ours, theirs, strict=True))


@dataclass(frozen=True)
class Track:
    definition: str
    ours: Callable[..., Tensor]
    peers: dict[str, dsa_peers.Peer]
    agree: Callable[[Tensor, Tensor], bool]
    longest: Callable[[list[Any]], Tensor]  # row of a workload, in tokens
    bands: tuple[int, ...]
    mean_target: float
    least_target: float


TRACKS = {
    "attention": Track(
        ATTENTION, lambda *inputs: sparse_attention(*inputs)[0], dsa_peers.ATTENTION, outputs_agree,
        lambda inputs: (inputs[4] >= 0).sum(1).max(), (0, 128, 512, 2048), 1.7, 1.2,
    ),
    "indexer": Track(
        INDEXER, topk_indexer, dsa_peers.INDEXER, choices_agree,
        lambda inputs: inputs[3].max(), (0, 2048, 4096, 2**20), 1.15, 0.95,
    ),
}  # fmt: skip


@dataclass
class Row:
    uuid: str
    longest: int
    ours_us: float
    peers_us: dict[str, float]
    disagreeing: list[str]

    @property
    def best(self) -> str:
        return min(self.peers_us, key=self.peers_us.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers_us[self.best] / self.ours_us


def workloads(spec: str, name: str) -> Iterator[tuple[str, list[Any]]]:
    """Each workload's uuid and arguments. A random input is drawn once for each shape."""
    dataset = open_dataset(spec)
    definition = dataset.definition(name)
    family, generator = family_of(definition, settings_for(definition)), torch.Generator("cuda")
    draw = cache(partial(family.draw, generator=generator))
    for _, workload in dataset.select([name]):
        dataset.fetch([workload])
        blobs, inputs = dataset.blobs(definition, workload), list[Any]()
        for key, declared in definition.inputs.items():
            source = workload.input(key)
            if isinstance(source, ScalarInput):
                inputs.append(source.value)
            elif isinstance(source, SafetensorsInput):
                with safe_open(blobs[source.path], framework="pt") as file:
                    inputs.append(file.get_tensor(source.tensor_key).cuda())
            else:
                shape = tuple(definition.shape_of(declared, workload.axes) or ())
                inputs.append(draw(key, shape, torch_dtype(declared.dtype)))
        yield workload.uuid, inputs


def time_in_turns(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median microseconds. The calls take turns, so that drift falls on all alike."""
    spans: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            spans[name] += measure(call, warmup=1, iterations=5).spans_ms
    return {name: 1e3 * statistics.median(values) for name, values in spans.items()}


def compare(track: Track, peers: dict[str, dsa_peers.Peer], uuid: str, inputs: list[Any]) -> Row:
    calls: dict[str, Callable[[], object]] = {"ours": partial(track.ours, *inputs)}
    prepared = {name: ready for name, peer in peers.items() if (ready := peer.prepare(*inputs))}
    ours = track.ours(*inputs)
    disagreeing = [name for name, call in prepared.items() if not track.agree(ours, call())]
    calls |= {name: graphed(call) for name, call in prepared.items()}
    us = time_in_turns(calls)
    return Row(uuid, int(track.longest(inputs)), us.pop("ours"), us, disagreeing)


def report(title: str, track: Track, rows: list[Row]) -> bool:
    """Print the table, and say whether all is well."""
    columns = ("count", "ours µs", "best peer µs", "speedup", "lowest")
    print(f"\n{title + ', longest row':28}" + "".join(f"{column:>14}" for column in columns) + "  best")
    groups = {f"{a + 1} to {b}": [r for r in rows if a < r.longest <= b] for a, b in pairwise(track.bands)}
    for label, group in (groups | {"all": rows}).items():
        if group:
            figures = [(r.ours_us, r.peers_us[r.best], r.speedup) for r in group]
            means = [*map(statistics.fmean, zip(*figures, strict=True)), min(r.speedup for r in group)]
            best = ", ".join(f"{name} {n}" for name, n in Counter(r.best for r in group).most_common())
            print(f"{label:28}{len(group):14}" + "".join(f"{x:14.2f}" for x in means) + f"  {best}")
    targets = (
        ("mean speedup", statistics.fmean(row.speedup for row in rows), track.mean_target),
        ("lowest speedup", min(row.speedup for row in rows), track.least_target),
    )
    for name, value, least in targets:
        print(f"{'met' if value >= least else 'MISSED':8}{name}: {value:.3f}, target {least}")
    wrong = [row for row in rows if row.disagreeing]
    for row in wrong:
        print(f"WRONG   {row.uuid}: ours differs from {', '.join(row.disagreeing)}")
    return not wrong and all(value >= least for _, value, least in targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--csv", type=Path, help="write every timing here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, timer {measure(torch.ones(1, device='cuda').neg_).timer}")

    records: list[tuple[object, ...]] = [("track", "workload", "longest", "library", "us")]
    passed = []
    for title, track in TRACKS.items():
        peers = {name: peer for name, peer in track.peers.items() if all(map(find_spec, peer.packages))}
        for name in sorted(track.peers.keys() - peers.keys()):
            print(f"left out: {name}, which needs {' and '.join(track.peers[name].packages)}")
        try:
            cases = workloads(arguments.dataset, track.definition) if peers else ()
            rows = [compare(track, peers, *case) for case in cases]
        except InputError as error:
            parser.error(str(error))
        if rows:
            passed.append(report(title, track, rows))
        for row in rows:
            times = {"ours": row.ours_us} | row.peers_us
            records += [(title, row.uuid, row.longest, *pair) for pair in times.items()]
    if not passed:
        parser.error("nothing was timed; install the peers, and name a dataset with DSA workloads")
    if arguments.csv:
        with arguments.csv.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(records)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
