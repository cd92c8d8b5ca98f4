"""Which differences between two observations count, and how they are written."""

import math
from xml.etree import ElementTree

import pytest

from dataset_samples import REFERENCE, definition
from harness.commands.regress import Regress
from harness.commands.regress.events import compare
from harness.commands.regress.report import regress_junit, regress_lines, regress_markdown
from harness.dataset.revisions.diff import diff
from harness.dataset.revisions.observation import Observation, OutputProfile, SolutionRun
from harness.dataset.revisions.snapshot import DatasetSnapshot, WorkloadEntry
from harness.schema.definition import Definition


def seen(verdict="pass", std=(1.0,) * 32, sketch=(3.0, 4.0), runs=32, solution=None, **more):
    profile = OutputProfile(rows=len(std), std=std, sketch=sketch).condensed(runs)
    solutions = (
        {"mine": SolutionRun(**{"digest": "d", "verdict": "pass"} | solution)} if solution is not None else {}
    )
    return Observation(verdict=verdict, outputs={"y": profile}, solutions=solutions, **more)


def timed(latency_ms, spread_ms=0.01, timer="cupti", **more):
    return seen(solution={"latency_ms": latency_ms, "spread_ms": spread_ms, "timer": timer, **more})


def regression(old, new):
    """Of one workload, under a reference that has changed."""
    sides = []
    for observed, reference in ((old, REFERENCE), (new, REFERENCE + "unused = 1\n")):
        entry = WorkloadEntry(definition="scale_w8", uuid="aaa", axes={"rows": 32}, observed=observed)
        sides.append(
            DatasetSnapshot(
                "side", None, {"scale_w8": Definition(**definition(reference=reference))}, [entry], {}
            )
        )
    found = diff(*sides)
    return compare(found, found.definitions[0].affected, Regress.tolerance)


ONE_TOKEN = (1.0,) * 21 + (2.0,) + (1.0,) * 10


@pytest.mark.parametrize(
    "old, new, status, kinds",
    [
        (seen(), seen(), 0, []),
        (seen(), seen(sketch=(3.001, 4)), 0, ["outputs-rounded"]),
        (seen(), seen(sketch=(3.01, 4)), 1, ["outputs-moved"]),
        (seen(), seen(sketch=(math.nan, 4)), 1, ["outputs-moved"]),
        (seen(), seen(std=(1.0,)), 1, ["outputs-moved"]),
        (seen(std=(math.nan, 0.0), sketch=(0,)), seen(std=(math.nan, 0.0), sketch=(0,)), 0, []),
        (seen(random=True), seen(random=True, sketch=(0, 0)), 0, []),
        (seen(generator="cpu"), seen(generator="H100", sketch=(0, 0)), 3, ["not-compared"]),
        (seen(generator="torch 2.11"), seen(generator="torch 2.13"), 0, []),
        (None, seen(), 3, ["not-compared"]),
        (seen(), seen("error"), 3, ["not-judged"]),
        (seen("error"), seen("invalid"), 1, ["not-compared", "new-invalid"]),
        (seen("invalid"), seen("invalid"), 0, ["still-invalid"]),
        (seen(), seen(warnings={"weak-workload": ""}), 0, ["new-warning"]),
        (seen(), seen(solution={"verdict": "fail"}), 1, ["fails"]),
        (seen(solution={"verdict": "fail"}), seen(solution={}), 0, ["now-passes"]),
        (seen(solution={"verdict": "fail"}), seen(solution={"verdict": "fail"}), 0, ["still-fails"]),
        (seen(solution={}), seen(solution={"verdict": "error"}), 3, ["not-judged"]),
        (timed(1.0), timed(1.04), 0, []),
        (timed(1.0), timed(1.1), 1, ["slower"]),
        (timed(1.1), timed(1.0), 0, ["faster"]),
        (timed(1.0), timed(1.1, spread_ms=0.1), 0, []),
        (timed(1.0), timed(2.0, hardware="another GPU"), 0, []),
        (timed(1.0), timed(2.0, timer="cuda-events"), 0, []),
        (timed(1.0), timed(2.0, digest="edited"), 1, ["slower"]),
        (timed(1.0, timer="wall-clock"), timed(1.4, timer="wall-clock"), 0, []),
        (timed(1.0, timer="wall-clock"), timed(2.0, timer="wall-clock"), 0, ["slower"]),
    ],
)
def test_events(old, new, status, kinds):
    found = regression(old, new)
    assert [event.kind for event in found.definitions[0].cases[0].events] == kinds
    assert found.exit_status == status
    junit = ElementTree.fromstring(regress_junit(found))
    assert (junit.get("failures") != "0", junit.get("errors") != "0") == (status == 1, status == 3)


@pytest.mark.parametrize(
    "runs, where", [(32, "from token 21; most at token 21"), (8, "most at tokens 20..23")]
)
def test_moved_statistics_name_their_tokens(runs, where):
    assert where in "\n".join(regress_lines(regression(seen(runs=runs), seen(std=ONE_TOKEN)), verbose=False))


def test_messages_stay_text():
    found = regression(seen(), seen("invalid", cause="<b>|[a](b)\n`c` \x1b]]>&\uffff"))
    row = regress_markdown(found).splitlines()[-1]
    assert row.endswith(r"aaa: &lt;b&gt;\|\[a\](b) \`c\` \\x1b\]\]&gt;&amp;" + "\uffff |")
    failure = ElementTree.fromstring(regress_junit(found)).find(".//failure")
    assert failure.get("message") == r"<b>|[a](b) `c` \x1b]]>&\uffff"
