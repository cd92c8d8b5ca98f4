import torch

from harness.candidate.trial import OutputSpec, Program, Trial
from harness.judge.strict import Layout, check_output
from harness.model.settings import Settings


def test_a_freed_output_is_poisoned_before_the_next_call_can_be_given_it(monkeypatch):
    """A GPU's allocator hands the same block out again. A CPU's only may, so here it is made to."""
    x, block, calls = torch.randn(4, 64), torch.zeros(4, 64), []
    monkeypatch.setattr(torch, "empty", lambda *_, **__: block)

    def works_once(x):
        calls.append(torch.empty(x.shape))
        return calls[-1].copy_(x * 2) if len(calls) == 1 else calls[-1]

    trial = Trial(Program(works_once, False, "cpu"), {"x": x}, [OutputSpec("y", [4, 64], "float32", 256)])
    found = []
    for _ in range(2):
        trial.call_watched()
        findings = check_output(Layout("y", 1), trial.outputs()[0], x * 2, Settings()).findings
        found.append([finding.code for finding in findings])
    assert found == [[], ["unwritten"]]
