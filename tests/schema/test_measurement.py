"""Which call GPU work belongs to, on lists that CUPTI recorded on an H100, in nanoseconds.

Each timed call has a cosine and the L2's flush before it, and a cosine after it.
"""

import json
import re
from pathlib import Path

import pytest

from harness.engine.gpu.cupti import _transfer_name
from harness.judge import times
from harness.schema.measurement import Activity, Measurement, attribute, unordered

RECORDED = json.loads(Path(__file__).with_name("activities.json").read_text())


def recorded(name):
    return [Activity(*row) for row in RECORDED[name]["activities"]], RECORDED[name]["windows"]


def kinds(names):
    return [re.search(r"(sin|cos|spin)(?=_kernel)|memcpy|Fill", name)[0] for name in names]


@pytest.mark.parametrize(
    ("name", "work", "spans_ns", "late"),
    [
        ("two_launches", ["sin", "memcpy"], [26_912, 15_200], []),
        ("graph", ["sin", "cos"], [3_584, 3_776], []),  # its kernels run on after the call has returned
        ("late_thread", ["spin"], [5_013_405, 5_013_373], ["sin", "sin"]),
        ("idle", [], [], []),
    ],
)
def test_a_call_has_the_work_that_it_launched_and_no_other(name, work, spans_ns, late):
    measurement = attribute(*recorded(name))
    assert [kinds(a.name for a in call) for call in measurement.activities] == [work, work]
    assert measurement.spans_ms == [span / 1e6 for span in spans_ns]
    assert kinds(a.name for a in measurement.late) == late
    assert measurement.stream == 7


def test_only_launches_on_the_callers_stream_are_in_single_file():
    plain, graph = (attribute(*recorded(name)) for name in ("two_launches", "graph"))
    assert plain.in_single_file and not graph.in_single_file
    plain.activities[1][0] = plain.activities[1][0]._replace(stream=13)
    assert not plain.in_single_file and not Measurement("cuda-events", [1.0]).in_single_file


def test_wall_time_runs_until_the_gpu_is_idle():
    assert attribute(*recorded("two_launches")).walls_ms == [0.070839, 0.048199]


def test_a_call_that_launches_nothing_is_refused():
    assert times.check_activity(attribute(*recorded("idle"))).code == "no-gpu-work"


@pytest.mark.parametrize(("name", "escaped"), [("joined_stream", []), ("loose_stream", ["sin"])])
def test_only_a_stream_that_is_not_joined_is_unordered(name, escaped):
    activities, (window,) = recorded(name)
    assert kinds(unordered(activities, *window, waits=lambda *_: False).unjoined) == escaped


def test_work_that_starts_early_but_is_waited_for_is_not_unjoined():
    activities, (window,) = recorded("loose_stream")
    early, unjoined = unordered(activities, *window, waits=lambda start, end: start < 720_000 <= end)
    assert (kinds(early), unjoined) == (["sin"], [])


def test_work_that_outlasts_the_callers_stream_is_unjoined_whatever_else_was_waited_for():
    hold, marker = Activity("hold", 0, 9000, 7, 0), Activity("marker", 9100, 9200, 7, 30)
    found = unordered([hold, Activity("gemm", 9050, 12_000, 13, 15), marker], 10, 20, waits=lambda *_: True)
    assert found == ([], ["gemm"])


def test_fills_of_other_values_and_copies_in_other_directions_are_other_work():
    """A copy's record has its direction in the low byte, and the kinds of memory above it."""
    names = [_transfer_name(*record, 64) for record in ((2, 0), (2, 255), (1, 0x030101), (1, 0x010302))]
    assert len(set(names)) == 4
    assert names[2] == _transfer_name(1, 0x030201, 64) == "memcpy of 64 bytes, host to device"
    calls = [[Activity(name, 0, 1)] for name in names[:2]]
    assert times.check_activity(Measurement("cupti", activities=calls)).code == "changing-launches"


def timed(stalls_us, drift_us=0, calls=20):
    """A flush and a call in each round of 10 ms. The first flushes start this long after they were queued."""
    activities, windows = [], []
    for index in range(calls):
        at, late = index * 10_000, (stalls_us[index] if index < len(stalls_us) else 3) + drift_us
        rows = [("flush", at + 5 + late, at + 40 + late, at, at + 5)]
        rows += [("call", at + 5010 + drift_us, at + 5020 + drift_us, at + 5001, at + 5005)]
        activities += [Activity(n, s * 1000, e * 1000, 7, a * 1000, 0, b * 1000) for n, s, e, a, b in rows]
        windows.append(tuple(1000 * (at + offset) for offset in (5000, 5006, 5025)))
    return attribute(activities, windows)


@pytest.mark.parametrize(
    ("stalls_us", "drift_us", "disturbed"),
    [
        ([], 0, False),
        ([2000, 2000], 0, False),  # a change of context, and one hiccup
        ([], 400, False),
        ([2000] * 20, 0, True),
        ([3, 900, 3, 3, 400, 3, 3, 1200], 0, True),
        ([2000] * 20, 400, True),
    ],
)
def test_work_that_stands_queued_shows_another_program(stalls_us, drift_us, disturbed):
    assert timed(stalls_us, drift_us).disturbed == disturbed
