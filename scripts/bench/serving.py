"""Time the serving kernels beside FlashInfer, flash-linear-attention (FLA) and transformers, on a GPU.

    python -m scripts.bench.serving [decode] [pool] [verify] [layer]

Times are medians by the contest's timer (cold L2). The floor is a plain copy that moves as many bytes.
The error is the worst relative L2 error of a request's output or state against a float64 recurrence.
A peer that is not installed is left out. Exits 1 if a result is wrong or a speed target is missed.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import gdn_kernels
from harness.engine.gpu.timing import measure
from harness_kernels.gdn import decode_entry

CHECKOUT = Path(__file__).resolve().parents[2]
ROUNDS = 3
# How many of the contest's 54 decode workloads have each batch size.
CONTEST_BATCHES = {1: 10, 4: 8, 8: 7, 16: 7, 32: 7, 48: 7, 64: 8}


@dataclass
class Case:
    label: str
    batch: int
    moved_bytes: int
    calls: dict[str, Callable[[], Any]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    times_us: dict[str, float] = field(default_factory=dict)
    busy_us: dict[str, float] = field(default_factory=dict)  # the span without the gaps between launches
    error_limit: float = 0.005

    def speedup(self, other: str) -> float:
        return self.times_us[other] / self.times_us["ours"]


def oracle() -> Any:
    return import_module("gdn_oracle")


def installed(*names: str) -> list[str]:
    return [name for name in names if find_spec(name)]


def libraries() -> dict[str, Any]:
    return {"ours": gdn_kernels} | {
        name: import_module(f"{name}.gdn_decode") for name in installed("flashinfer")
    }


def token_bytes(x: SimpleNamespace) -> int:
    return sum(tensor.nbytes for tensor in (x.q, x.k, x.v, x.v, x.a, x.b))  # the output is as big as v


def worst_error(*pairs: tuple[torch.Tensor, torch.Tensor]) -> float:
    return max(oracle().relative_error(actual, expected) for actual, expected in pairs)


def decode_cases() -> Iterator[Case]:
    """The contest's decode: 4/8 heads, fp32 state."""

    def ours(*inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = torch.empty_like(inputs[2]), torch.empty_like(inputs[3])
        arguments = inputs + outputs
        decode_entry.run(*arguments)
        return outputs

    peers = {name: import_module(f"wrappers.{name}_decode").run for name in installed("flashinfer", "fla")}
    for batch in CONTEST_BATCHES:
        x = oracle().make_inputs((batch, 1), batch)
        expected, states = oracle().decode(**vars(x))
        case = Case(f"decode 4/8 fp32 B={batch}", batch, 2 * x.state.nbytes + token_bytes(x))
        for name, run in ({"ours": ours} | peers).items():
            case.calls[name] = partial(run, *(vars(x) | {"state": x.state.clone()}).values(), 128**-0.5)
            output, state = case.calls[name]()
            case.errors[name] = worst_error((output, expected), (state, states[:, 0]))
        yield case


def pool_cases() -> Iterator[Case]:
    """16/64 heads on a bf16 pool, shuffled slots, fused q/k norm."""
    for batch in (1, 2, 4, 8, 16, 32, 64, 128, 256):
        x = oracle().make_inputs((batch, 1), batch, heads=(16, 64), keys="raw", state_dtype=torch.bfloat16)
        slots = torch.randperm(2 * batch, device="cuda")[:batch].int()
        expected, states = oracle().decode(**vars(x), normalise=True)
        case = Case(f"pool 16/64 bf16 B={batch}", batch, 2 * x.state.nbytes + token_bytes(x))
        for name, library in libraries().items():
            pool = x.state.repeat(2, 1, 1, 1)
            pool[slots] = x.state
            case.calls[name] = partial(
                library.gated_delta_rule_decode_pretranspose, **vars(x) | {"state": None},
                output=torch.empty_like(x.v), initial_state=pool, initial_state_indices=slots,
            )  # fmt: skip
            output, _ = case.calls[name]()
            case.errors[name] = worst_error((output, expected), (pool[slots], states[:, 0]))
        yield case


def verify_cases() -> Iterator[Case]:
    """16/32 heads, 4 tokens, an fp32 pool that is only read; without snapshots, then with."""
    for keep in (False, True):
        for batch in (1, 4, 16, 64):
            x = oracle().make_inputs((batch, 4), batch, heads=(16, 32), keys="raw")
            slots = torch.randperm(batch, device="cuda").int()
            expected, states = oracle().decode(**vars(x) | {"state": x.state[slots]}, normalise=True)
            label = f"verify 16/32 {'snapshots ' * keep}B={batch}"
            case = Case(label, batch, (5 if keep else 1) * x.state.nbytes + token_bytes(x))
            for name, library in libraries().items():
                buffer = torch.empty_like(states, dtype=torch.float32) if keep else None
                case.calls[name] = partial(
                    library.gated_delta_rule_mtp,
                    x.q, x.k, x.v, x.state, slots, x.A_log, x.a, x.dt_bias, x.b,
                    output=torch.empty_like(x.v), intermediate_states_buffer=buffer,
                    disable_state_update=True,
                )  # fmt: skip
                output, _ = case.calls[name]()
                snapshots = [] if buffer is None else [(buffer, states)]
                case.errors[name] = worst_error((output, expected), *snapshots)
            yield case


def layer_cases() -> Iterator[Case]:
    """Qwen3-Next's layer in bf16. The error is against the same weights in fp32, run by our recurrence."""
    if not installed("transformers"):
        return
    from transformers import DynamicCache, Qwen3NextConfig
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    config = Qwen3NextConfig(num_hidden_layers=4)
    theirs = Qwen3NextGatedDeltaNet(config, 0).to("cuda", torch.bfloat16)
    ours = gdn_kernels.GatedDeltaNet.from_transformers(theirs)
    exact = copy.deepcopy(ours).float()
    weight_bytes = sum(weight.nbytes for weight in ours.parameters())

    for batch, tokens in ((1, 512), (1, 8192), (8, 1024), (1, 1), (32, 1), (256, 1)):
        slots = torch.arange(batch, device="cuda")
        cache, exact_cache = ours.new_cache(batch), exact.new_cache(batch)
        x = torch.randn(batch, tokens, config.hidden_size, device="cuda", dtype=torch.bfloat16)
        calls: dict[str, Callable[..., Any]]
        if tokens == 1:
            prompt, their_cache = (
                torch.randn_like(x.expand(-1, 8, -1).contiguous()),
                DynamicCache(config=config),
            )
            ours(prompt, cache, slots)
            exact(prompt.float(), exact_cache, slots)
            theirs(prompt, their_cache)
            calls = {"ours": partial(ours, x, cache, slots), "transformers": partial(theirs, x, their_cache)}
        else:
            bounds = torch.arange(batch + 1, device="cuda") * tokens
            fresh = torch.full_like(slots, -1)
            calls = {
                "ours": partial(ours, x.flatten(0, 1), cache, fresh, write_slots=slots, cu_seqlens=bounds),
                "transformers": lambda x=x: theirs(x, DynamicCache(config=config)),
            }
        expected = exact(x.float(), exact_cache, slots)
        moved = weight_bytes + 2 * x.nbytes + (2 if tokens == 1 else 1) * cache.state.nbytes
        label = f"layer decode B={batch}" if tokens == 1 else f"layer prefill {batch}x{tokens}"
        case = Case(label, batch, moved, calls)
        for name, call in calls.items():
            case.errors[name] = worst_error((call().view_as(x), expected))
        case.error_limit = 1.5 * case.errors["transformers"]  # Both round to bf16 between their steps.
        yield case


SECTIONS = {"decode": decode_cases, "pool": pool_cases, "verify": verify_cases, "layer": layer_cases}


def time_case(case: Case) -> None:
    """Rounds take turns among the contestants, so that drift falls on all alike."""
    source = torch.randn(case.moved_bytes // 8, device="cuda")
    target = torch.empty_like(source)
    # The driver's copy is the faster for large sizes, and an elementwise kernel for small ones.
    copies = {"memcpy": partial(target.copy_, source), "kernel": partial(torch.neg, source, out=target)}
    calls = case.calls | copies
    spans: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            measurement = measure(call, warmup=3, iterations=30)
            spans[name] += measurement.spans_ms
            if measurement.activities:
                busy_ns = [sum(a.end - a.start for a in work) for work in measurement.activities]
                case.busy_us[name] = statistics.median(busy_ns) / 1e3
    case.times_us = {name: 1e3 * statistics.median(values) for name, values in spans.items()}
    case.times_us["copy"] = min(case.times_us[name] for name in copies)
    case.calls = {}


def print_case(case: Case) -> None:
    for name, error in case.errors.items():
        time_us = case.times_us[name]
        print(
            f"{case.label:30}{name:13}{time_us:9.2f}{case.busy_us.get(name, float('nan')):9.2f}"
            f"{case.moved_bytes / 1e6:9.1f}{case.moved_bytes / time_us / 1e3:7.0f}"
            f"{case.times_us['copy']:9.2f}{case.times_us['copy'] / time_us:9.0%}{error:9.1e}"
            f"{case.speedup(name):8.2f}",
            flush=True,
        )


def targets(section: str, cases: list[Case]) -> Iterator[tuple[str, float, float]]:
    """Each target that the installed peers allow: its name, the measured ratio and the least accepted."""

    def lowest(
        other: str, chosen: list[Case], least: float, what: str = ""
    ) -> Iterator[tuple[str, float, float]]:
        if chosen and other in chosen[0].times_us:
            worst = min(chosen, key=lambda case: case.speedup(other))
            yield f"lowest speedup over {other}{what} ({worst.label})", worst.speedup(other), least

    if section == "decode":
        if "flashinfer" in cases[0].times_us:
            speedups = [case.speedup("flashinfer") for case in cases]
            yield "mean speedup over flashinfer", statistics.fmean(speedups, CONTEST_BATCHES.values()), 1.15
        yield from lowest("flashinfer", cases, 1.0)
        yield from lowest("fla", cases, 1.0)
    elif section == "pool":
        yield from lowest("flashinfer", cases, 1.0)
        yield from lowest("copy", [case for case in cases if case.batch >= 32], 1 / 1.05, " from batch 32")
    elif section == "verify":
        yield from lowest("flashinfer", [case for case in cases if "snapshots" not in case.label], 1.3)
        yield from lowest("flashinfer", [case for case in cases if "snapshots" in case.label], 1.0)


def run_section(section: str, cases: Iterator[Case]) -> bool:
    """Time and print a section; True if every result is right and every target is met."""
    print(f"\n{'case':30}{'':13}{'µs':>9}{'busy µs':>9}{'MB':>9}{'GB/s':>7}{'copy µs':>9}", end="")
    print(f"{'of floor':>9}{'error':>9}{'÷ ours':>8}")
    done = []
    for case in cases:
        time_case(case)
        print_case(case)
        done.append(case)
    wrong = [case.label for case in done if case.errors["ours"] > case.error_limit]
    for label in wrong:
        print(f"WRONG   {label}: the error is above its limit")
    results = list(targets(section, done))
    for name, value, least in results:
        print(f"{'met' if value >= least else 'MISSED':8}{name}: {value:.3f}, target {least:.3f}")
    return not wrong and all(value >= least for _, value, least in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)"
    )
    sections = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in sections if name not in SECTIONS]:
        parser.error(f"no section is named {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device, and PyTorch sees none")
    sys.path += [str(CHECKOUT / "tests/support"), str(CHECKOUT / "solution/baselines")]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, timer {measure(torch.ones(1, device='cuda').neg_).timer}")
    print(f"peers: {', '.join(installed('flashinfer', 'fla', 'transformers')) or 'none installed'}")
    passed = [run_section(name, SECTIONS[name]()) for name in sections]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
