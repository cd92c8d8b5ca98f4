import math

import pytest
import torch

import toys
from harness.families import settings_for
from harness.families.tensors import Case, family_of
from harness.schema.contest import MOE

DEFINITION = toys.doubling(name=MOE, op_type="moe")
FAMILY = family_of(DEFINITION, settings_for(DEFINITION))
EXPERT_TIE = {0: 9, 1: 8, 32: 7, 33: 6, 64: 5, 65: 4, 96: 3, 97: 2, 2: 2}
GROUP_TIE = {0: 9, 1: 8, 32: 7, 33: 6, 64: 5, 65: 4, 96: 3, 97: 2, 128: 3, 129: 2}
NO_TIE = EXPERT_TIE | {2: 1.99}
TIE_IN_A_DROPPED_GROUP = NO_TIE | {200: 2}


def codes(logits_by_expert, *, tokens=1, wrong=0, value=0.0):
    """The first `tokens` of 40 have these logits, and token `wrong` gets `value` for its output."""
    generator = torch.Generator().manual_seed(0)
    logits, expected = torch.randn(40, 256, generator=generator), torch.randn(40, 64, generator=generator)
    logits[:tokens] = -5
    for expert, logit in logits_by_expert.items():
        logits[:tokens, expert] = logit
    case = Case({"routing_logits": logits, "routing_bias": torch.zeros(256)}, [expected])
    actual = expected.clone()
    actual[wrong] = value
    return [(finding.code, finding.severity) for finding in FAMILY.strict(case, [actual]).findings]


@pytest.mark.parametrize("tie", [EXPERT_TIE, GROUP_TIE], ids=["experts", "groups"])
def test_a_tie_may_fall_either_way(tie):
    assert codes(tie) == [("routing-tie", "warning")]


def test_a_tie_excuses_nothing_else():
    lost = [("token-error", "error")]
    assert codes(NO_TIE) == lost
    assert codes(TIE_IN_A_DROPPED_GROUP) == lost
    assert codes(EXPERT_TIE, wrong=1) == lost
    assert codes(EXPERT_TIE, tokens=40) == lost
    assert codes(EXPERT_TIE, value=math.inf) == [("non-finite", "error")]
