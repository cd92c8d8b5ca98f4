"""Which call GPU work belongs to, on lists that CUPTI recorded on an H100, in nanoseconds.

Each timed call has a cosine and the L2's flush before it, and a cosine after it.
"""

import json
import re
from pathlib import Path

import pytest

from harness.gpu.measurement import Activity, attribute, unordered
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
    assert kinds(unordered(activities, *window)) == escaped
