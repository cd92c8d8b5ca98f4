import ctypes

import pytest
import torch

from harness.engine.candidate.trial import OutputSpec, Program, Trial
from harness.judge.strict import Layout, check_output
from harness.schema.device import CPU
from harness.schema.settings import Settings


def test_a_freed_output_is_poisoned_before_the_next_call_can_be_given_it(monkeypatch):
    """A GPU's allocator hands the same block out again. A CPU's only may, so here it is made to."""
    x, block, calls = torch.randn(4, 64), torch.zeros(4, 64), []
    monkeypatch.setattr(torch, "empty", lambda *_, **__: block)
    monkeypatch.setattr(torch, "full", lambda _, value, dtype, **__: block.view(dtype).fill_(value))

    def works_once(x):
        calls.append(torch.empty(x.shape))
        return calls[-1].copy_(x * 2) if len(calls) == 1 else calls[-1]

    trial = Trial(Program(works_once, False, CPU), {"x": x}, [OutputSpec("y", [4, 64], "float32", 256)])
    found = []
    for _ in range(2):
        trial.call_watched()
        findings = check_output(Layout("y", 1), trial.outputs()[0], x * 2, Settings()).findings
        found.append([finding.code for finding in findings])
    assert found == [[], ["unwritten"]]


def beside(y, offset):
    """The byte at this offset from a destination's start, in memory that the tensor does not own."""
    return (ctypes.c_char * 1).from_address(y.data_ptr() + offset)


@pytest.mark.parametrize("rows", [4, 5000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("act", "codes"),
    [
        (lambda x, y: None, []),
        (lambda x, y: x[-1, -1].neg_(), ["changed-input"]),
        (lambda x, y: x.t_(), ["changed-input"]),
        (lambda x, y: x.set_(x + 1), ["changed-input"]),
        (lambda x, y: setattr(x, "data", x.view(torch.int32)), ["changed-input"]),
        (lambda x, y: x.set_(x.clone()), []),
        (lambda x, y: setattr(beside(y, -1), "raw", b"x"), ["out-of-bounds-write"]),
        (lambda x, y: setattr(beside(y, y.nbytes), "raw", b"x"), ["out-of-bounds-write"]),
    ],
    ids=["nothing", "written", "reshaped", "rebound", "retyped", "rebound-alike", "before", "after"],
)
def test_side_effects_show_on_inputs_of_any_size(rows, act, codes):
    inputs = {"w": torch.ones(3), "x": torch.randn(rows, 64), "gain": 2.0}
    program = Program(lambda w, x, gain, y: act(x, y), True, CPU)
    trial = Trial(program, inputs, [OutputSpec("y", [7], "float32", 7)])
    trial.call_watched()
    assert [finding.code for finding in trial.side_effects(trial.outputs(), [])] == codes
    assert trial.written == ["x"] * ("changed-input" in codes)


def test_putting_an_overwritten_input_back_is_a_change():
    program = Program(lambda x, y: x.fill_(1), True, CPU)
    trial = Trial(program, {"x": torch.ones(3)}, [OutputSpec("y", [7], "float32", 7)])
    trial.overwrite({"x": torch.zeros(3)})
    trial.call_watched()
    assert [finding.code for finding in trial.side_effects(trial.outputs(), [])] == ["changed-input"]
