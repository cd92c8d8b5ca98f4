"""Nsight Compute's counters for each launch, and what they say bounds it."""

import csv
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from harness.engine.instruments import short_name
from harness.files.text import counted

SECTIONS = ("SpeedOfLight", "LaunchStats", "Occupancy", "WarpStateStats")
_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_TENSOR = f"sm__pipe_tensor_cycles_active{_OF_PEAK}"
_LOCAL = ("l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum", "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum")
METRICS = (_TENSOR, *_LOCAL)  # that those sections lack

_SECTOR_BYTES = 32
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
_STALLS_SHOWN = 3
_BUSY_PERCENT = 60  # below it in both memory and compute, Nsight Compute too calls a kernel latency-bound
_LIMITS = {  # blocks that fit on an SM
    "warps": "block size",
    "registers": "registers",
    "shared_mem": "shared memory",
    "barriers": "barriers",
    "blocks": "blocks per SM",
}
_WAITS = {
    "long_scoreboard": "loads from global or local memory",
    "short_scoreboard": "shared memory or special functions",
    "mio_throttle": "the queue to shared memory and special functions",
    "lg_throttle": "the queue to global and local memory",
    "math_pipe_throttle": "a busy arithmetic unit",
    "wait": "the previous instruction's result",
    "barrier": "other warps at a barrier",
    "membar": "a memory fence",
    "gmma": "the tensor cores",
    "no_instruction": "instructions to be fetched",
    "imc_miss": "constants to be fetched",
    "drain": "their stores to finish",
    "not_selected": "their turn",
    "sleeping": "the end of a sleep",
    "branch_resolving": "a branch's target",
}


@dataclass(frozen=True)
class Counters:
    """Percentages are of the GPU's peak. Whatever the GPU did not give is None."""

    name: str
    duration_ms: float | None
    memory_percent: float | None  # the busiest of DRAM, L2 and L1
    dram_percent: float | None
    compute_percent: float | None
    tensor_percent: float | None
    occupancy_percent: float | None  # achieved
    theoretical_occupancy_percent: float | None
    occupancy_limit: str | None
    blocks: int | None
    threads: int | None
    registers: int | None
    shared_bytes: int | None
    spill_bytes: int | None  # read and written in local memory, by all threads
    stalls: dict[str, float]  # the main reasons, with their percentage of the warps' cycles
    bound: str | None  # memory, compute or latency
    summary: str


def parse(table: str) -> list[Counters]:
    """`ncu --page raw --csv --print-units base`: names, units, then a row for each launch."""
    rows = list(csv.DictReader(line for line in table.splitlines() if line.startswith('"')))
    return [_counters(row) for row in rows[1:]]


def _counters(row: Mapping[str, str]) -> Counters:
    values = {name: value for name, text in row.items() if (value := _number(text)) is not None}

    def whole(name: str) -> int | None:
        return round(values[name]) if name in values else None

    duration_ns, stalls = values.get("gpu__time_duration.sum"), _stalls(values)
    spill_bytes = (
        round(sum(values[n] for n in _LOCAL)) * _SECTOR_BYTES if values.keys() >= {*_LOCAL} else None
    )
    bound, summary = _bound(values, stalls)
    return Counters(
        name=short_name(row["Kernel Name"]),
        duration_ms=duration_ns and duration_ns / 1e6,
        memory_percent=values.get(f"gpu__compute_memory_throughput{_OF_PEAK}"),
        dram_percent=values.get(f"gpu__dram_throughput{_OF_PEAK}"),
        compute_percent=values.get(f"sm__throughput{_OF_PEAK}"),
        tensor_percent=values.get(_TENSOR),
        occupancy_percent=values.get("sm__warps_active.avg.pct_of_peak_sustained_active"),
        theoretical_occupancy_percent=values.get("sm__maximum_warps_per_active_cycle_pct"),
        occupancy_limit=_occupancy_limit(values),
        blocks=whole("launch__grid_size"),
        threads=whole("launch__block_size"),
        registers=whole("launch__registers_per_thread"),
        shared_bytes=whole("launch__shared_mem_per_block"),
        spill_bytes=spill_bytes,
        stalls=stalls,
        bound=bound,
        summary=summary + ("; it also spills to local memory." if spill_bytes else "."),
    )


def _number(text: str | None) -> float | None:
    try:
        value = float((text or "").replace(",", ""))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _stalls(values: Mapping[str, float]) -> dict[str, float]:
    cycles = {
        found[1]: value for name, value in values.items() if (found := _STALL.fullmatch(name)) and value
    }
    total = sum(cycles.values())
    cycles.pop("selected", None)  # the cycle in which a warp issues
    return {
        name: round(100 * cycles[name] / total, 1)
        for name in sorted(cycles, key=lambda n: -cycles[n])[:_STALLS_SHOWN]
    }


def _occupancy_limit(values: Mapping[str, float]) -> str | None:
    """The grid's size, if it gives no SM as many blocks as would fit."""
    fit = {
        label: values[name]
        for key, label in _LIMITS.items()
        if (name := f"launch__occupancy_limit_{key}") in values
    }
    if not fit:
        return None
    fewest = min(fit.values())
    sms = values.get("device__attribute_multiprocessor_count", 0)
    if values.get("launch__grid_size", math.inf) <= (fewest - 1) * sms:
        return "grid size"
    if values.get("sm__maximum_warps_per_active_cycle_pct") == 100:
        return None
    return ", ".join(label for label, blocks in fit.items() if blocks == fewest)


def _bound(values: Mapping[str, float], stalls: Mapping[str, float]) -> tuple[str | None, str]:
    memory = values.get(f"gpu__compute_memory_throughput{_OF_PEAK}")
    compute = values.get(f"sm__throughput{_OF_PEAK}")
    if memory is None or compute is None:
        return None, "The GPU gave no throughput counters for it"
    if memory >= max(compute, _BUSY_PERCENT):
        l2 = values.get(f"lts__throughput{_OF_PEAK}", 0)
        l1 = values.get("l1tex__throughput.avg.pct_of_peak_sustained_active", 0)
        unit = "the L2" if l2 >= l1 else "the L1 and shared memory"
        if values.get(f"gpu__dram_throughput{_OF_PEAK}", 0) >= memory - 1:
            unit = "DRAM"
        return "memory", f"Bound by memory, at {memory:.0f}% of the peak of {unit}"
    if compute >= _BUSY_PERCENT:
        unit = "the tensor cores" if values.get(_TENSOR, 0) >= 0.9 * compute else "the SMs"
        return "compute", f"Bound by compute, at {compute:.0f}% of the peak of {unit}"
    causes = []
    blocks, sms = values.get("launch__grid_size"), values.get("device__attribute_multiprocessor_count")
    if blocks and sms and blocks < sms:
        causes.append(f"it has {counted(round(blocks), 'block')} for {sms:.0f} SMs")
    if stall := next(iter(stalls), None):
        causes.append(
            f"its warps spend {stalls[stall]:.0f}% of their time waiting for {_WAITS.get(stall, stall)}"
        )
    return "latency", "Bound by latency" + (f": {', and '.join(causes)}" if causes else "")
