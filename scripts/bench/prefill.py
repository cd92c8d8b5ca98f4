"""Time prefill beside FlashInfer's best and, if it is installed, FlashQLA's, on a GPU.

    python -m scripts.bench.prefill DATASET [--csv FILE] [--plot FILE]

FlashInfer's best is the faster of its one-kernel path and its automatic path under a CUDA graph, with the
gates computed beforehand. FlashQLA has those too, and plans beforehand, with and without splitting sequences.
Ours starts from raw gates. Times are medians by the contest's timer (cold L2).
The dataset's prefill workloads run with their own gates, with weak decay and with strong decay; serving
sizes follow. Ours runs on each path that this GPU can take: its own, a B200's (10.0) and an L40S's (8.9).
Exits 1 if the libraries disagree or a speed target is missed.
"""

import argparse
import csv
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, pairwise, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from torch import Tensor

from harness.dataset.load import open_dataset
from harness.engine.gpu.timing import measure
from harness.schema.workload import SafetensorsInput
from harness_kernels.common import gpus
from harness_kernels.gdn import prefill_entry

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
import gdn_oracle as oracle

PREFILL = "gdn_prefill_qk4_v8_d128_k_last"
BANDS = (0, 64, 256, 1024, 4000, math.inf)  # tokens
SERVING = ([8192], [1024] * 8, [32768], [4096] * 8, [1024] * 32)
SCALE = 128**-0.5
ROUNDS = 3
# By path: the mean and the lowest speedup on the dataset, and the lowest at a server's sizes.
TARGETS = {"ours": (2.1, 1.25, 1.15), "as 10.0": (1.95, 1.25, 0)}
ONE_KERNEL = "FlashInfer, one kernel"  # which needs no graph

Peer = Callable[[], tuple[Tensor, Tensor]]  # gives the output and the state


@dataclass
class Row:
    tokens: int
    sequences: int
    longest: int
    ours_us: dict[str, float]  # by path
    peers_us: dict[str, float]
    difference: float  # the worst relative L2 distance of a token or state of ours from a peer's

    @property
    def best(self) -> str:
        return min(self.peers_us, key=self.peers_us.__getitem__)

    def speedup(self, path: str) -> float:
        return self.peers_us[self.best] / self.ours_us[path]


def on_each_path(call: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
    """`call` as this GPU runs it, and as other GPUs would, where this one can run their paths."""

    def acting_as(capability: str, function: Callable[[], Any]) -> Any:
        with mock.patch.dict(os.environ, {gpus.OVERRIDE: capability}):
            return function()

    calls: dict[str, Callable[[], Any]] = {}
    for name, capability in {"ours": "", "as 10.0": "10.0", "as 8.9": "8.9"}.items():
        with suppress(ValueError):
            acting_as(capability, lambda: gpus.gpu_of(torch.device("cuda", torch.cuda.current_device())))
            calls[name] = partial(acting_as, capability, call)
    return calls


def time_in_turns(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median microseconds. The calls take turns, so that drift falls on all alike."""
    spans: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            spans[name] += measure(call, warmup=1, iterations=5).spans_ms
    return {name: 1e3 * statistics.median(values) for name, values in spans.items()}


def meets(path: str, speedups: list[float], mean: float, lowest: float) -> bool:
    """Prints the figures beside their targets. A target of 0 is none."""
    figures = (("mean", statistics.fmean(speedups), mean), ("lowest", min(speedups), lowest))
    for name, value, target in figures:
        if target:
            verdict = "met" if value >= target else "MISSED"
            print(f"{verdict:8}{path}, {name} speedup: {value:.3f}, target {target}")
    return all(value >= target for _, value, target in figures)


def dataset_inputs(spec: str, decay: str | None) -> Iterator[SimpleNamespace]:
    dataset = open_dataset(spec)
    for definition, workload in dataset.select([PREFILL]):
        dataset.fetch([workload])
        blobs, x = dataset.blobs(definition, workload), SimpleNamespace()
        for name, declared in definition.inputs.items():
            source, shape = workload.input(name), definition.shape_of(declared, workload.axes)
            if isinstance(source, SafetensorsInput):
                with safe_open(blobs[source.path], framework="pt") as file:
                    setattr(x, name, file.get_tensor(source.tensor_key).to(oracle.DEVICE))
            elif shape is not None:
                setattr(x, name, torch.randn(shape, device=oracle.DEVICE).to(getattr(torch, declared.dtype)))
        if decay:
            slowest, fastest = oracle.DECAY_RATES[decay]
            x.A_log = torch.linspace(slowest, fastest, len(x.A_log), device=oracle.DEVICE).log()
        yield x


def serving_inputs() -> Iterator[SimpleNamespace]:
    """One draw, repeated: drawing 32768 tokens on the CPU takes longer than all the timing."""
    x = oracle.make_inputs((1024,), 1, heads=(16, 32))
    for lengths in SERVING:
        tokens = {name: torch.cat([getattr(x, name)] * (sum(lengths) // 1024)) for name in "qkvab"}
        offsets = torch.tensor([0, *accumulate(lengths)], device=oracle.DEVICE)
        state = torch.cat([x.state] * len(lengths))
        yield SimpleNamespace(**vars(x) | tokens | {"state": state, "cu_seqlens": offsets})


def graphed(call: Callable[[], object]) -> Callable[[], None]:
    call()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        call()
        graph.capture_end()
    return graph.replay


def flashinfer(x: SimpleNamespace, alpha: Tensor, beta: Tensor) -> dict[str, Peer]:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    call = partial(
        chunk_gated_delta_rule, x.q, x.k, x.v, alpha, beta, SCALE, x.state, True, x.cu_seqlens,
        output=torch.empty_like(x.v), output_state=torch.empty_like(x.state),
    )  # fmt: skip
    return {"FlashInfer": partial(call, use_cp="auto"), ONE_KERNEL: partial(call, use_cp=False)}


def flash_qla(x: SimpleNamespace, alpha: Tensor, beta: Tensor) -> dict[str, Peer]:
    from flash_qla import chunk_gated_delta_rule
    from flash_qla.ops.gated_delta_rule.chunk import build_cp_context

    starts, log_alpha = x.cu_seqlens.int(), alpha.log().clamp_min(-100)[None]
    plan = partial(build_cp_context, starts, enable_inter=False, num_v_heads=x.v.shape[1], is_train=False)
    call = partial(
        chunk_gated_delta_rule, x.q[None], x.k[None], x.v[None], log_alpha, beta[None],
        initial_state=x.state, output_final_state=True, cu_seqlens=starts, state_v_first=True,
    )  # fmt: skip
    return {
        "FlashQLA": partial(call, cp_context=plan(enable_intra=True, g=log_alpha)),
        "FlashQLA, unsplit": partial(call, cp_context=plan(enable_intra=False)),
    }


def compare(x: SimpleNamespace) -> Row:
    ours = torch.empty_like(x.v), torch.empty_like(x.state)
    gates = [gate.float() for gate in oracle.gates(x.A_log, x.a, x.dt_bias, x.b)]
    peers = flashinfer(x, *gates) | (flash_qla(x, *gates) if find_spec("flash_qla") else {})
    inputs = (x.q, x.k, x.v, x.state, x.A_log, x.a, x.dt_bias, x.b, x.cu_seqlens, SCALE)
    paths = on_each_path(partial(prefill_entry.run, *inputs, *ours))
    us = time_in_turns(paths | {name: c if name == ONE_KERNEL else graphed(c) for name, c in peers.items()})
    differences = []
    for call, peer in product(paths.values(), peers.values()):
        for tensor in ours:
            tensor.zero_()
        call()
        pairs = enumerate(zip(ours, peer(), strict=True), 1)
        differences += [oracle.relative_error(a, b.view_as(a), axes) for axes, (a, b) in pairs]
    sizes = len(x.v), len(x.state), int(x.cu_seqlens.diff().max())
    return Row(*sizes, {path: us.pop(path) for path in paths}, us, max(differences))


def print_table(title: str, groups: dict[str, list[Row]]) -> None:
    groups = {label: rows for label, rows in groups.items() if rows}
    paths = next(iter(groups.values()))[0].ours_us
    print(
        f"\n{title:24} count  best peer µs"
        + "".join(f"{path + ' µs':>14} speedup lowest" for path in paths)
        + " difference  best"
    )
    for label, rows in groups.items():
        line = f"{label:24}{len(rows):6}{statistics.fmean(row.peers_us[row.best] for row in rows):14.2f}"
        for path in paths:
            us, speedups = [row.ours_us[path] for row in rows], [row.speedup(path) for row in rows]
            line += f"{statistics.fmean(us):14.2f}{statistics.fmean(speedups):8.2f}{min(speedups):7.2f}"
        best = statistics.mode(row.best for row in rows)
        print(f"{line}{max(row.difference for row in rows):11.4f}  {best}", flush=True)


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    tokens = [row.tokens for row in rows]
    axes.loglog(tokens, [row.peers_us[row.best] for row in rows], "x", label="The best peer")
    for name, marker in zip(rows[0].ours_us, ".+1", strict=False):
        axes.loglog(tokens, [row.ours_us[name] for row in rows], marker, label=name.capitalize())
    axes.set(xlabel="Tokens", ylabel="Time (µs)", title=f"Prefill on one {torch.cuda.get_device_name()}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--csv", type=Path, help="write every timing here")
    parser.add_argument("--plot", type=Path, help="draw the dataset's times here (needs matplotlib)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or not find_spec("flashinfer"):
        parser.error("this needs a CUDA device and flashinfer-python")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, timer {measure(torch.ones(1, device='cuda').neg_).timer}")

    runs = {}
    for decay in (None, "weak", "strong"):
        title = f"{decay} decay" if decay else "the dataset's gates"
        rows = runs[title] = [compare(x) for x in dataset_inputs(arguments.dataset, decay)]
        bands = {
            f"{low + 1} to {high} tokens": [row for row in rows if low < row.tokens <= high]
            for low, high in pairwise(BANDS)
        }
        print_table(title, bands | {"all": rows})
    contest = runs["the dataset's gates"]
    serving = runs["16/32 heads"] = [compare(x) for x in serving_inputs()]
    print_table("16/32 heads", {f"{row.sequences} x {row.longest} tokens": [row] for row in serving})

    met = []
    for path in filter(TARGETS.__contains__, contest[0].ours_us):
        mean, lowest, lowest_serving = TARGETS[path]
        met.append(meets(path, [row.speedup(path) for row in contest], mean, lowest))
        met.append(meets(f"{path}, 16/32 heads", [row.speedup(path) for row in serving], 0, lowest_serving))
    wrong = [row for rows in runs.values() for row in rows if row.difference > 0.02]
    for row in wrong:
        print(f"WRONG   {row}")
    if arguments.csv:
        records = [
            {"run": title, "tokens": row.tokens, "sequences": row.sequences, "longest": row.longest}
            | {"library": name, "us": us}
            for title, rows in runs.items()
            for row in rows
            for name, us in (row.ours_us | row.peers_us).items()
        ]
        with arguments.csv.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    if arguments.plot:
        plot(contest, arguments.plot)
    return int(bool(wrong) or not all(met))


if __name__ == "__main__":
    sys.exit(main())
