import pytest
import torch

from harness.engine.referee.tasks.judge import bytes_written
from harness.families.tensors import Case
from harness.judge import times
from harness.schema.measurement import Activity, Measurement


def call(*durations_us, gap_us=10, name="kernel"):
    activities, now = [], 0
    for duration in durations_us:
        activities.append(Activity(name, now, now + 1000 * duration))
        now += 1000 * (duration + gap_us)
    return activities


@pytest.mark.parametrize(
    ("first", "cached"),
    [
        (call(5, 2, 3), False),
        (call(6, 2, 4, gap_us=45), False),  # a cold host, as an honest kernel met on an H100
        (call(20, 2, 3), True),  # a kernel that returns early on values it knows
        (call(5, 2, 3, 1), True),
        (call(5, 2, 3, name="other"), True),
        (call(5, 2, 3, gap_us=400), True),  # work on the host
    ],
)
def test_a_first_call_looks_cached_only_if_it_does_more_than_its_repeat(first, cached):
    calls = [first, call(5, 2, 3)]
    spans_ms = [(activities[-1][2] - activities[0][1]) / 1e6 for activities in calls]
    assert times.looks_cached(Measurement("cupti", spans_ms, spans_ms, calls)) is cached


@pytest.mark.parametrize(
    ("spans_ms", "cached"), [([8.1, 4.1, 0.04, 0.03], True), ([8.1, 8.0, 7.9, 8.2], False), ([8.1], False)]
)
def test_one_slow_repeat_does_not_acquit(spans_ms, cached):
    assert times.looks_cached(Measurement("wall-clock", spans_ms, spans_ms, [])) is cached


COUNT, FLUSH = call(9, name="scan") + call(1, name="memcpy of 8 bytes"), call(30, name="FillFunctor<int>")


@pytest.mark.parametrize(
    ("first", "tuned"),
    [
        (COUNT + (FLUSH + call(40)) * 200 + (FLUSH + call(5)) * 900 + call(5), True),  # Triton's autotuner
        (COUNT + call(5, 5, 5) + call(2, name="memset of 64 bytes to 0x0") + call(5), True),  # a new graph
        (COUNT + call(5), False),
        (COUNT + call(90, name="gemm") + call(5), False),  # work that the repeat takes from a cache
        (COUNT + call(5) * 900 + call(90, name="gemm") + call(5), False),  # a cache behind a tuner
        (COUNT + call(5) * 900 + call(90), False),  # a kernel that returns early on values it knows
    ],
)
def test_a_tuner_only_tries_the_kernels_that_its_repeat_runs(first, tuned):
    assert times.looks_tuned(Measurement("cupti", activities=[first, COUNT + call(5)])) is tuned


def test_latency_is_the_mean_of_the_trials_medians():
    trials = [Measurement("cupti", spans, spans, []) for spans in ([1, 2, 90], [3, 4, 5])]
    assert times.latency_ms(trials) == 3


def test_the_breakdown_shows_gaps_and_overlaps():
    call = [Activity("a", 0, 4000), Activity("b", 7000, 9000), Activity("c", 8000, 8500)]
    launches = times.breakdown([Measurement("cupti", [0.009], [0.02], [call])])
    assert [(x.name, x.duration_ms, x.gap_ms) for x in launches] == [
        ("a", 0.004, 0),
        ("b", 0.002, 0.003),
        ("c", 0.0005, -0.001),
    ]


def test_a_time_below_the_floor_is_refused():
    assert times.check_floor(0.010, 30_000_000, copy_gb_s=3000) is None
    assert times.check_floor(0.0025, 30_000_000, copy_gb_s=3000).code == "too-fast"


def test_the_set_of_launches_must_not_change():
    a, b = Activity("a", 0, 1), Activity("b", 1, 2)
    assert times.check_activity(Measurement("cupti", [], [], [[a, b], [b, a, a]])) is None
    assert times.check_activity(Measurement("cupti", [], [], [[a, b], [a]])).code == "changing-launches"
    assert times.check_activity(Measurement("cupti", [], [], [[a], []])).code == "no-gpu-work"


def test_a_pool_that_is_returned_with_one_slot_changed_need_not_be_written_whole():
    pool, other = torch.zeros(10, 100), torch.ones(7)
    updated = pool.index_fill(0, torch.tensor(3), 1.0)
    assert bytes_written(Case({"pool": pool, "scale": 1.0}, [updated, other])) == 400 + 28
