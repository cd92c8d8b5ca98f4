import pytest

from harness.judge.times import Timed, looks_cached


def call(*durations_us, gap_us=10, name="kernel"):
    activities, now = [], 0
    for duration in durations_us:
        activities.append((name, now, now + 1000 * duration))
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
    assert looks_cached(Timed("cupti", spans_ms, spans_ms, calls)) is cached
