"""Which call GPU work belongs to, on lists that CUPTI recorded on an H100, in nanoseconds.

Each timed call has a cosine and the L2's flush before it, and a cosine after it.
"""

import json
import re
from pathlib import Path

import pytest

from harness.gpu.cupti import _transfer_name
from harness.gpu.measurement import Activity, Measurement, attribute, unordered
from harness.judge import times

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
