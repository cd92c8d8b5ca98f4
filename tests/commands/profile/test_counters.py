"""Nsight Compute's counters, as they were recorded on a GPU."""

from pathlib import Path

import pytest

from harness.commands.profile.counters import parse

RAW = (Path(__file__).parents[2] / "fixtures" / "instruments" / "raw.csv").read_text()
DECODE, PRODUCT, ADDITION, SPILLS, PREFILL, PREPARE, SCAN = parse(RAW)


def test_the_figures_are_those_of_the_report():
    assert (DECODE.name, DECODE.duration_ms) == ("advance_states", 0.019904)
    assert (DECODE.memory_percent, DECODE.compute_percent) == (69.86, 13.65)
    assert (DECODE.occupancy_percent, DECODE.theoretical_occupancy_percent) == (21.32, 25)
    assert (DECODE.blocks, DECODE.threads, DECODE.registers, DECODE.spill_bytes) == (2048, 64, 123, 0)
    assert list(DECODE.stalls) == ["long_scoreboard", "mio_throttle", "short_scoreboard"]


@pytest.mark.parametrize(
    ("kernel", "bound", "words"),
    [
        (DECODE, "memory", "at 70% of the peak of DRAM."),
        (PRODUCT, "compute", "at 90% of the peak of the tensor cores."),
        (SPILLS, "memory", "; it also spills to local memory."),
        (PREPARE, "latency", "it has 4 blocks for 132 SMs, and its warps spend 39% of their time waiting"),
    ],
)
def test_one_sentence_says_what_bounds_a_kernel(kernel, bound, words):
    assert kernel.bound == bound and words in kernel.summary


def test_what_limits_occupancy():
    limits = [kernel.occupancy_limit for kernel in (DECODE, ADDITION, PREFILL, SCAN)]
    assert limits == ["registers", None, "registers, shared memory", "grid size"]


def test_notices_and_separators_change_nothing():
    assert parse("==WARNING== Note\n" + RAW.replace('"19904"', '"19,904"'))[0] == DECODE


@pytest.mark.parametrize("missing", ["n/a", "nan", ""])
def test_a_missing_counter_is_not_made_up(missing):
    kernel = parse(RAW.replace('"69.86"', f'"{missing}"'))[0]
    assert (kernel.memory_percent, kernel.bound, kernel.registers) == (None, None, 123)
