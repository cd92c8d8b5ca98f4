"""Time sparse attention and the top-k indexer beside the open libraries, on a Hopper GPU.

    pip install flashinfer-python vllm sglang nvidia-cudnn-frontend
    python -m scripts.bench.dsa DATASET [--csv FILE]

vLLM brings FlashAttention-3, FlashMLA and DeepGEMM; a library that is not installed is left out, and named.
Each peer plans and rearranges its inputs untimed, and replays a CUDA graph. Ours is called plainly. Times are
medians by the contest's timer (cold L2), and a speedup is over the best peer for that workload.
Ours runs on each path that this GPU can take: its own, a B200's (10.0) and an L40S's (8.9).
A server's sizes follow, each with its share of the memory's speed, which is that of a large copy.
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

import torch
from safetensors import safe_open
from torch import Tensor

from harness.dataset.load import open_dataset
from harness.engine.gpu.timing import copy_bandwidth_gb_s, measure
from harness.families import settings_for
from harness.families.tensors import family_of
from harness.judge.tensors import torch_dtype
from harness.schema.errors import InputError
from harness.schema.workload import SafetensorsInput, ScalarInput
from harness_kernels.dsa import sparse_attention, topk_indexer
from scripts.bench import dsa_peers, dsa_serving
from scripts.bench.prefill import graphed, meets, on_each_path, time_in_turns
from scripts.dataset.dsa_definitions import ATTENTION, INDEXER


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
    targets: dict[str, tuple[float, float]]  # by path: the mean and the lowest speedup
    serving: Callable[[], Iterator[dsa_serving.Case]]
    serving_targets: tuple[float, float]  # the same, for this GPU's own path


TRACKS = {
    "attention": Track(
        ATTENTION, lambda *inputs: sparse_attention(*inputs)[0], dsa_peers.ATTENTION, outputs_agree,
        lambda inputs: (inputs[4] >= 0).sum(1).max(), (0, 128, 512, 2048),
        {"ours": (1.7, 1.2), "as 10.0": (1.7, 1.2), "as 8.9": (0.8, 0)},
        dsa_serving.attention, (1.1, 1.0),
    ),
    "indexer": Track(
        INDEXER, topk_indexer, dsa_peers.INDEXER, choices_agree,
        lambda inputs: inputs[3].max(), (0, 2048, 4096, 2**20),
        {"ours": (1.15, 0.95), "as 10.0": (1.15, 0.95), "as 8.9": (0, 0.4)},
        dsa_serving.indexer, (1.1, 0.95),
    ),
}  # fmt: skip


@dataclass
class Row:
    uuid: str
    longest: int
    ours_us: dict[str, float]  # by path
    peers_us: dict[str, float]
    disagreeing: list[str]

    @property
    def best(self) -> str:
        return min(self.peers_us, key=self.peers_us.__getitem__)

    def speedup(self, path: str) -> float:
        return self.peers_us[self.best] / self.ours_us[path]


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


def compare(track: Track, peers: dict[str, dsa_peers.Peer], uuid: str, inputs: list[Any]) -> Row:
    paths = on_each_path(partial(track.ours, *inputs))
    prepared = {name: ready for name, peer in peers.items() if (ready := peer.prepare(*inputs))}
    ours = paths["ours"]()
    disagreeing = [name for name, call in (paths | prepared).items() if not track.agree(ours, call())]
    us = time_in_turns(paths | {name: graphed(call) for name, call in prepared.items()})
    return Row(uuid, int(track.longest(inputs)), {path: us.pop(path) for path in paths}, us, disagreeing)


def report(title: str, track: Track, rows: list[Row]) -> bool:
    """Print the table, and say whether all is well."""
    paths = rows[0].ours_us
    columns = "".join(f"{path + ' µs':>14} speedup lowest" for path in paths)
    print(f"\n{title + ', longest row':24} count  best peer µs{columns}  best")
    groups = {f"{a + 1} to {b}": [r for r in rows if a < r.longest <= b] for a, b in pairwise(track.bands)}
    for label, group in (groups | {"all": rows}).items():
        if group:
            line = f"{label:24}{len(group):6}{statistics.fmean(r.peers_us[r.best] for r in group):14.2f}"
            for path in paths:
                us, speedups = [r.ours_us[path] for r in group], [r.speedup(path) for r in group]
                line += f"{statistics.fmean(us):14.2f}{statistics.fmean(speedups):8.2f}{min(speedups):7.2f}"
            best = ", ".join(f"{name} {n}" for name, n in Counter(r.best for r in group).most_common())
            print(f"{line}  {best}")
    met = [meets(path, [row.speedup(path) for row in rows], *track.targets[path]) for path in paths]
    return all_agree(rows) and all(met)


def report_serving(title: str, track: Track, rows: list[Row], least_bytes: list[int]) -> bool:
    bytes_per_us = 1e3 * copy_bandwidth_gb_s()
    columns = "".join(f"{path + ' µs':>14} memory speedup" for path in rows[0].ours_us)
    print(f"\n{title + ', a server':24}  best peer µs memory{columns}  best")
    for row, moved in zip(rows, least_bytes, strict=True):
        floor, theirs = moved / bytes_per_us, row.peers_us[row.best]
        ours = (f"{us:14.1f}{floor / us:7.0%}{row.speedup(path):8.2f}" for path, us in row.ours_us.items())
        print(f"{row.uuid:24}{theirs:14.1f}{floor / theirs:7.0%}{''.join(ours)}  {row.best}")
    met = meets("ours, a server", [row.speedup("ours") for row in rows], *track.serving_targets)
    return all_agree(rows) and met


def all_agree(rows: list[Row]) -> bool:
    wrong = [row for row in rows if row.disagreeing]
    for row in wrong:
        print(f"WRONG   {row.uuid}: ours differs from {', '.join(row.disagreeing)}")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--csv", type=Path, help="write every timing here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    torch.manual_seed(0)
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
            sizes = list(track.serving())
            serving = [compare(track, peers, case.label, case.inputs) for case in sizes]
            passed.append(report_serving(title, track, serving, [case.least_bytes for case in sizes]))
            rows += serving
        for row in rows:
            times = row.ours_us | row.peers_us
            records += [(title, row.uuid, row.longest, *pair) for pair in times.items()]
    if not passed:
        parser.error("nothing was timed; install the peers, and name a dataset with DSA workloads")
    if arguments.csv:
        with arguments.csv.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(records)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
