"""Time the FP8 MoE beside the open libraries on a Hopper GPU, and compare each with the reference.

    pip install flashinfer-python vllm
    python -m scripts.bench.moe DATASET

vLLM brings DeepGEMM; a library that is not installed is left out, and named. Each peer plans untimed and
replays a CUDA graph, routing included. Ours is called plainly. Times are medians by the contest's timer (cold
L2), and a speedup is over the best peer for that workload. A second table has uneven routing.
Ours runs on each path that this GPU can take: its own, a B200's (10.0) and an L40S's (8.9).
Exits 1 if anyone's error is above the strict judge's limit, or a speed target is missed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from harness.dataset.load import open_dataset
from harness.families import settings_for
from harness.judge.official import outside_tolerance
from harness.judge.strict import row_errors
from harness.schema.contest import MOE
from harness.schema.errors import InputError
from harness.schema.settings import Settings
from harness_kernels.moe import fp8_block_scale_moe
from scripts.bench.dsa import workloads
from scripts.bench.dsa_peers import Peer
from scripts.bench.moe_peers import PEERS, Inputs, route
from scripts.bench.prefill import graphed, meets, on_each_path, time_in_turns

TARGETS = {"ours": (1.12, 0.95), "as 10.0": (1.10, 0.65), "as 8.9": (0, 0)}  # the mean and the lowest speedup

# What is added to the logit of a local expert, by its rank from 1.
SKEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "one takes all": lambda rank: torch.where(rank == 1, 20.0, -20.0),
    "no local expert": lambda rank: torch.full_like(rank, -20.0),
    "heavy tail": lambda rank: 3 / rank,
}


@dataclass
class Row:
    label: str
    tokens: int
    loads: list[int]
    ours_us: dict[str, float]  # by path
    peers_us: dict[str, float]
    token_errors: dict[str, float]  # the worst
    matched: dict[str, float]

    def speedup(self, path: str) -> float:
        return min(self.peers_us.values()) / self.ours_us[path]


def skewed(given: Inputs) -> Iterator[tuple[str, Inputs]]:
    local = slice(given.first_expert, given.first_expert + len(given.w1))
    rank = torch.arange(1.0, len(given.w1) + 1, device=given.logits.device)
    for label, skew in SKEWS.items():
        logits, bias = given.logits.clone(), given.bias.clone()
        logits[:, local] += skew(rank)
        if label == "one takes all":
            bias[given.first_expert] += 2  # or its group would not be kept
        yield label, given._replace(logits=logits, bias=bias)


def compare(
    peers: dict[str, Peer], reference: Callable[..., Tensor], settings: Settings, label: str, given: Inputs
) -> Row:
    everyone = route(given)[0].flatten().bincount(minlength=len(given.bias))
    loads = everyone[given.first_expert :][: len(given.w1)].tolist()
    theirs = {name: call for name, peer in peers.items() if (call := peer.prepare(loads, given))}
    ours, expected = on_each_path(partial(fp8_block_scale_moe, *given)), reference(*given).float()
    row = Row(label, len(given.x), loads, {}, {}, {}, {})
    for name, call in (ours | theirs).items():
        output = call().float()
        row.token_errors[name] = float(row_errors(output, expected).max())
        row.matched[name] = 1 - float(outside_tolerance(output, expected, settings)[0].float().mean())
    row.peers_us = time_in_turns(ours | {name: graphed(call) for name, call in theirs.items()})
    row.ours_us = {path: row.peers_us.pop(path) for path in ours}
    return row


def show(rows: list[Row]) -> None:
    paths = rows[0].ours_us
    times = (f"{name} µs" for name in rows[0].peers_us | paths)
    columns = ("tokens", "experts", "pairs", "most", *times, *(f"{path} speedup" for path in paths))
    print(f"\n{'routing':16}" + "".join(f"{column:>{len(column) + 2}}" for column in columns))
    for row in rows:
        counts = (row.tokens, sum(map(bool, row.loads)), sum(row.loads), max(row.loads))
        cells = [*map(str, counts), *(f"{us:.1f}" for us in (row.peers_us | row.ours_us).values())]
        cells += [f"{row.speedup(path):.2f}" for path in paths]
        print(
            f"{row.label:16}"
            + "".join(cell.rjust(len(c) + 2) for cell, c in zip(cells, columns, strict=True))
        )


def accurate(name: str, rows: list[Row], uneven: list[Row], limit: float) -> bool:
    error = max(row.token_errors[name] for row in rows + uneven)
    matched = min(row.matched[name] for row in rows)
    verdict = "met" if error <= limit else "MISSED"
    print(f"{verdict:8}{name}: worst token error {error:.3f}, limit {limit}; least matched {matched:.3f}")
    return error <= limit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    peers = {name: peer for name, peer in PEERS.items() if all(map(find_spec, peer.packages))}
    for name in sorted(PEERS.keys() - peers.keys()):
        print(f"left out: {name}, which needs {' and '.join(PEERS[name].packages)}")
    try:
        definition = open_dataset(arguments.dataset).definition(MOE)
        cases = sorted(
            (Inputs(*given) for _, given in workloads(arguments.dataset, MOE)), key=lambda c: len(c.x)
        )
    except InputError as error:
        parser.error(str(error))
    if not peers or not cases:
        parser.error("nothing was timed; install the peers, and name a dataset with MoE workloads")

    print(torch.cuda.get_device_name())
    settings, scope = settings_for(definition), dict[str, Callable[..., Tensor]]()
    exec(definition.reference, scope)
    measure = partial(compare, peers, scope["run"], settings)
    show(rows := [measure("as given", case) for case in cases])
    # The largest workload within each band of sizes.
    largest = {sum(len(case.x) > edge for edge in (16, 64, 128)): case for case in cases}
    show(uneven := [measure(*variant) for case in largest.values() for variant in skewed(case)])
    print()
    met = [meets(path, [row.speedup(path) for row in rows], *TARGETS[path]) for path in rows[0].ours_us]
    met += [accurate(name, rows, uneven, settings.error_limit) for name in rows[0].token_errors]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
